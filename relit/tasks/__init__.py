"""What a task's module and its DataModule share."""
