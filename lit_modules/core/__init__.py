"""What the task modules are built from: losses, evaluation, the optimiser and loading."""
