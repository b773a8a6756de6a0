#!/bin/bash
# A job that requeues itself: sbatch configs/slurm.sbatch --config configs/qa.yaml
#SBATCH --job-name=relit
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=%x-%j.log
#
# One task is one rank. For GPUs add the same number to sbatch, as in
#   sbatch --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 configs/slurm.sbatch --config ...
# The 180 seconds above must cover one optimiser step and one checkpoint.
set -euo pipefail

# Sums are added in another order with another thread count, so fix it across restarts.
export OMP_NUM_THREADS=${SLURM_CPUS_PER_TASK:-1}
export PYTHONUNBUFFERED=1

srun --cpus-per-task="$OMP_NUM_THREADS" --kill-on-bad-exit=1 relit fit "$@" \
    --trainer.num_nodes="$SLURM_JOB_NUM_NODES" \
    --trainer.devices="${SLURM_NTASKS_PER_NODE:-1}" &
step=$!

# This shell outlives SIGTERM, as srun would answer it by killing the ranks before they have saved.
trap : TERM
trap 'kill -USR1 "$step"' USR1
while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done
wait "$step"
