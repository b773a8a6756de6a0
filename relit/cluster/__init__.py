"""Keeping a job going: SLURM, the rule for requeueing, and the watchdog. None imports torch."""
