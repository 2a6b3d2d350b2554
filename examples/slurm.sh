#!/bin/bash
# Runs a training command until it is done, through any number of preemptions and time limits:
#     sbatch --ntasks-per-node 4 examples/slurm.sh onward train RECIPE --run-dir runs/long
#SBATCH --requeue
#SBATCH --signal=USR1@120
#SBATCH --open-mode=append

# torchrun turns every exit status into 1, so a run that wants to go on also writes its status into this file.
export ONWARD_REQUEUE_FILE="$PWD/.onward-requeue-$SLURM_JOB_ID"
rm -f "$ONWARD_REQUEUE_FILE"

srun "$@"
status=$?

if [ -s "$ONWARD_REQUEUE_FILE" ]; then
  status=$(head -n 1 "$ONWARD_REQUEUE_FILE")
fi
rm -f "$ONWARD_REQUEUE_FILE"

# One task of an array has the array's own number, which would requeue them all.
job=$SLURM_JOB_ID
if [ -n "$SLURM_ARRAY_JOB_ID" ]; then
  job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
fi

# 138 and 140 are pauses on SIGUSR1 and SIGUSR2, ahead of the time limit; 75 is TimeLimit(per_job=True) or a hang.
# A job that is preempted is requeued by SLURM itself.
case $status in
  75 | 138 | 140) scontrol requeue "$job" ;;
esac
exit "$status"
