class RelitError(ValueError):
    """A fault in the user's data, settings or run directory, which the CLI prints as one line."""
