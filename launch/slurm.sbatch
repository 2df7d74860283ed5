#!/usr/bin/env bash
# Runs a job under SLURM, with one torchrun on each node. It saves and goes back into the queue
# when its time is nearly up, and then goes on from where it was. To save and stop it, run
# `scancel --batch --signal=TERM JOB_ID`: a plain scancel also signals srun, which kills the tasks.
#
#   sbatch --nodes 4 --gpus-per-node 8 launch/slurm.sbatch job.yaml [dotted.key=value]...
#
#SBATCH --job-name=torchest
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -euo pipefail
: "${1:?Name a job file.}"
: "${SLURM_JOB_ID:?Submit this script with sbatch.}"

# SIGUSR1 is the warning that is asked for above. After SIGTERM the job must stay cancelled, unless
# it was a preemption.
# The tasks are told by way of scancel, because srun would answer a signal by killing them at once.
warned=false
trap 'warned=true; scancel --signal=TERM "$SLURM_JOB_ID" || true' USR1
trap 'scancel --signal=TERM "$SLURM_JOB_ID" || true' TERM

# The seconds that torchrun gives its workers to save after a signal, before it kills them.
# Keep it below the 120 s of --signal.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT="${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-100}"

nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
srun --kill-on-bad-exit=0 torchrun \
  --nnodes "$SLURM_JOB_NUM_NODES" \
  --rdzv-backend c10d \
  --rdzv-endpoint "${nodes%%$'\n'*}:${RDZV_PORT:-29400}" \
  --rdzv-id "$SLURM_JOB_ID" \
  --nproc-per-node "${NPROC_PER_NODE:-auto}" \
  -m torchest run "$@" &
step=$!

while kill -0 "$step" 2>/dev/null; do
  wait "$step" || true # a signal ends the wait early
done
code=0
wait "$step" || code=$?

# torchrun exits with 1 both after an error and after saving, so only the warning or SLURM's record
# tells them apart. SLURM does not requeue a preempted job that ends within its grace time. A job
# that is no longer running has been cancelled or requeued already.
if ((code != 0)); then
  record=$(scontrol show job "$SLURM_JOB_ID") || record=JobState=RUNNING
  if [[ $record == *JobState=RUNNING* ]] && { "$warned" || [[ $record == *PreemptTime=[0-9]* ]]; }; then
    scontrol requeue "$SLURM_JOB_ID"
  fi
fi
exit "$code"
