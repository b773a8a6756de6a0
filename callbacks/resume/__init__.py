"""What `Requeue` is built from: checkpoints, signals, SLURM and Lightning's state."""
