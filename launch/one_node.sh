#!/usr/bin/env bash
# Runs a job on this machine under torchrun.
#
#   NPROC_PER_NODE=2 launch/one_node.sh job.yaml [dotted.key=value]...
set -euo pipefail
: "${1:?Name a job file.}"

# The seconds that torchrun gives its workers to save after a signal, before it kills them.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT="${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-100}"

exec torchrun \
  --standalone \
  --local-addr 127.0.0.1 \
  --nproc-per-node "${NPROC_PER_NODE:-auto}" \
  -m torchest run "$@"
