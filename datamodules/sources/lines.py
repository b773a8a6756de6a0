"""A file's bytes as UTF-8 text: line by line, or whole."""

import codecs
import io
from collections.abc import Iterator
from pathlib import Path

from relit.runtime.errors import RelitError
from relit.runtime.interruption import between_pieces
from relit.runtime.log import log

from . import limits
from .faults import BadRecord
from .files import format_suffix, open_file, unreadable

_BLOCK = 2**20


def read_lines(path: str | Path) -> Iterator[str]:
    """As `read_raw_lines`, without the endings. Only LF and CRLF end a line."""
    for number, line in enumerate(read_raw_lines(str(path)), 1):
        if line.endswith("\n"):
            line = line[:-1].removesuffix("\r")
        elif number == 1 and "\r" in line:
            log.warning(f"{path}: read as one line, since CR alone ends none; save it with LF")
        yield line


def read_raw_lines(path: str, newline: str = "\n") -> Iterator[str]:
    """Yield a file's lines with their endings. `newline` is as for `open`.

    A byte that is not UTF-8 spoils only its own line, so callers ask `encoding_fault` about each.
    """
    count = blank = unreported = 0
    # A whole JSON document is often one line.
    limit = limits.JSON_DOCUMENT if format_suffix(path) == ".json" else limits.RECORD
    with (
        open_file(path) as file,
        io.TextIOWrapper(file, "utf-8-sig", "surrogateescape", newline) as text,
    ):
        try:
            while line := text.readline(limit + 1):
                count += 1
                # UTF-16 and archives fail at once, and the rest of them would pass for text.
                if count == 1 and (cause := encoding_fault(line[:2])):
                    raise RelitError(f"{path}, line 1: {cause}")
                if len(line) > limit:
                    raise limits.too_long(f"{path}, line {count}: the line", limit)
                blank = blank + 1 if line.isspace() else 0
                if blank > limits.BLANK_LINES:
                    raise RelitError(
                        f"{path}, line {count}: more than {limits.BLANK_LINES:,} lines in a row "
                        "are blank; remove them"
                    )
                if (unreported := unreported + len(line)) > _BLOCK:
                    unreported = 0
                    between_pieces()
                yield line
        except RelitError:
            raise
        except Exception as error:
            raise unreadable(f"{path}, line {count + 1}", error) from error


def encoding_fault(line: str) -> str | None:
    """Why a line from `read_raw_lines` is not text, if it is not."""
    if not line.isascii():
        try:
            line.encode()
        except UnicodeEncodeError as error:  # The decoder kept the byte as a lone surrogate.
            return _not_utf8(ord(line[error.start]) - 0xDC00)
    return None


def read_whole(path: str, limit: int) -> bytearray:
    """A file's bytes. Reading stops once they hold more than `limit` characters."""
    decoder = codecs.getincrementaldecoder("utf-8-sig")("surrogateescape")
    content, characters = bytearray(), 0
    with open_file(path) as file:
        while block := file.read(_BLOCK):
            characters += len(decoder.decode(block))
            if characters > limit:
                raise limits.too_long(f"{path}: the document", limit)
            content += block
            between_pieces()
    return content


def decoded(path: str, content: bytearray) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise BadRecord(f"{path}, line {number}", _not_utf8(error.object[error.start])) from None


def _not_utf8(byte: int) -> str:
    return f"byte 0x{byte:02x} is not UTF-8; save the file as UTF-8"
