#!/usr/bin/env bash
# Runs a job on machines that may come and go. Start it on each. After every change, training goes
# on from the newest checkpoint. The machine at RDZV_ENDPOINT has to stay.
#
#   NNODES=1:4 RDZV_ENDPOINT=node0:29400 launch/elastic.sh job.yaml [dotted.key=value]...
set -euo pipefail
: "${1:?Name a job file.}"

# When torchrun shares its store with the workers, it announces the address only in the first round,
# and a machine that joins later waits for it in vain.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1

# The seconds that torchrun gives its workers to save after a signal, before it kills them.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT="${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-100}"

exec torchrun \
  --nnodes "${NNODES:?Set it to the fewest and the most machines, such as 1:4.}" \
  --rdzv-backend c10d \
  --rdzv-endpoint "${RDZV_ENDPOINT:?Set it to host:port on a machine that stays.}" \
  --rdzv-id "${RDZV_ID:-torchest}" \
  --max-restarts "${MAX_RESTARTS:-10}" \
  --nproc-per-node "${NPROC_PER_NODE:-auto}" \
  -m torchest run "$@"
