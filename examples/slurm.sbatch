#!/usr/bin/env bash
# Train on a Slurm cluster, and requeue the job at each time limit until training has finished.
# Submit it from the repository's root, with the Python environment activated:
#
#   sbatch examples/slurm.sbatch --preset llama_1b --data texts/ --out /shared/llama
#
# Arguments after the file name go to train.py. --out must be on a shared disk or in a bucket.
# Options before the file name, such as `--nodes 4 --partition gpu`, override the lines below.
# A requeued job runs the code that is in the repository at that time. Use scancel to stop the job.
#
# Tested against stub commands only. It has not been run on a real Slurm cluster.

#SBATCH --job-name=plaintrain
#SBATCH --nodes=2

# JAX gives each task one GPU, so keep these two numbers equal.
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8

# train.py starts a data worker on every CPU of its task but one.
#SBATCH --cpus-per-task=8
#SBATCH --mem-per-cpu=8G

# Five minutes before the time limit, SIGTERM makes train.py save a checkpoint and exit with 143.
# The time limit must leave room to start up and train before that, or the job requeues forever.
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@300

# Slurm may also requeue the job after a preemption or a node failure. All launches share one log.
#SBATCH --requeue
#SBATCH --output=%x-%j.log
#SBATCH --open-mode=append

set -u

# Some Slurm versions do not pass --cpus-per-task from sbatch to srun.
# With --kill-on-bad-exit=0, the first task to exit does not kill tasks that are still saving.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 python -u train.py "$@"
status=$?

# scancel also sends SIGTERM, but a canceled job is no longer in the RUNNING state.
if [ "$status" -eq 143 ]; then
  state=$(squeue --jobs="$SLURM_JOB_ID" --noheader --format=%T)
  if [ "$state" = RUNNING ]; then
    echo "Requeueing job $SLURM_JOB_ID. It will resume from the latest checkpoint."
    scontrol requeue "$SLURM_JOB_ID"
  fi
fi
exit "$status"
