#!/usr/bin/env bash
# Runs a job on a fixed set of machines. Start it on each, with NODE_RANK from 0 up.
#
#   NNODES=2 NODE_RANK=0 MASTER_ADDR=node0 launch/multi_node.sh job.yaml [dotted.key=value]...
set -euo pipefail
: "${1:?Name a job file.}"

# The seconds that torchrun gives its workers to save after a signal, before it kills them.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT="${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-100}"

exec torchrun \
  --nnodes "${NNODES:?Set it to the number of machines.}" \
  --node-rank "${NODE_RANK:?Set it to the number of this machine, from 0 up.}" \
  --master-addr "${MASTER_ADDR:?Set it to the address of machine 0.}" \
  --master-port "${MASTER_PORT:-29500}" \
  --nproc-per-node "${NPROC_PER_NODE:-auto}" \
  -m torchest run "$@"
