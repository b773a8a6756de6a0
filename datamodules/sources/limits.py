"""How much text is read at once, so that a wrong file is refused before it fills the memory."""

from relit.runtime.errors import RelitError

# These two count characters. Corpora such as text8 are one line of 100 million.
RECORD = 250_000_000
JSON_DOCUMENT = 1_000_000_000
# A megabyte of gzip can hold a thousand million line breaks, which would take minutes to read.
BLANK_LINES = 100_000


def too_long(what: str, limit: int) -> RelitError:
    return RelitError(
        f"{what} has more than {limit:,} characters; save it as smaller records, one a line"
    )
