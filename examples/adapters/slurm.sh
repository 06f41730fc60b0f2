#!/usr/bin/env bash
# One training run on several nodes, which survives pre-emption and time limits:
#
#   sbatch slurm.sh data-bin --task multilingual_translation ... --save-dir parent
#
# The data and --save-dir must be on a file system that all nodes share.
#SBATCH --job-name=fairseq-adapters
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=48:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

# Five minutes before the time limit, Slurm signals this script, which tells the run to save and exit.
timed_out=no
trap 'timed_out=yes; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1

srun --kill-on-bad-exit=1 fairseq-train "$@" &
srun_pid=$!
wait "$srun_pid"
status=$?
if [[ $timed_out == yes ]]; then
  wait "$srun_pid" # the signal interrupted the first wait
  status=$?
  # Slurm itself requeues a pre-empted job. Either way the same command runs again, and resumes the run.
  ((status == 0)) || scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
