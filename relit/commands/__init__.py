"""The subcommands that need no Trainer, and what the command line shows."""
