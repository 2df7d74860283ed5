#!/usr/bin/env bash
# Runs a job as a TF_CONFIG cluster on this machine's loopback, with the roles of the TFJob.
#
#   CLUSTER=chief=1,worker=1,ps=1 launch/local_cluster.sh job.yaml [dotted.key=value]...
set -euo pipefail
: "${1:?Name a job file.}"

exec torchest run --cluster "${CLUSTER:-chief=1,worker=2,ps=2,evaluator=1}" "$@"
