"""The parser of the command line and of configs, with its help and its messages."""
