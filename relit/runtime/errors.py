import errno

# No room on the disk, in the quota, or under the limit on a file's size.
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class RelitError(ValueError):
    """A fault in the user's data, settings or run directory, which the CLI prints as one line."""


def printable(name: str) -> str:
    """A file's name as text that can be stored: a byte that is not UTF-8 becomes an escape."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")
