#!/bin/bash
# A run that outlives time limits and pre-emption. Adjust the sizes, activate the environment, and:
#   sbatch examples/train.sbatch prior-train --preset original --data 'shards/{0000..0999}.tar'
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=10
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Without the B: prefix the warning goes to the trainers, not to this script.
#SBATCH --signal=USR1@300

# Pre-emption sends SIGTERM to this script too, which must wait while the trainers save.
trap : TERM

srun "$@"
status=$?
if [ "$status" -eq 75 ]; then
    # Incomplete: a job that was cancelled also saves and exits 75, and must stay cancelled.
    scontrol requeue Incomplete "$SLURM_JOB_ID"
fi
exit "$status"
