"""Token ids as records hold them, and overlapping windows that score each of them once."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from relit.runtime.errors import RelitError

TokenDtype = Literal["uint8", "uint16", "int16", "uint32", "int32", "int64"]


class TokenWindow(NamedTuple):
    start: int
    stop: int
    # Counted from `start`: the first token that no earlier window has scored.
    extended: int


def windows(tokens: int, length: int, stride: int) -> Iterator[TokenWindow]:
    """Cover a sequence. The last window is right-aligned, so that it has a full context."""
    last = max(0, tokens - length)
    covered = 0
    for start in (*range(0, last, stride), last):
        stop = min(tokens, start + length)
        yield TokenWindow(start, stop, covered - start)
        covered = stop


def token_ids(value: Any, dtype: TokenDtype | None) -> np.ndarray:
    """A `tokens` field as int64 [tokens]. Only raw bytes are read as `dtype`."""
    if isinstance(value, bytes | bytearray | memoryview):
        if dtype is None:
            raise RelitError("'tokens' is raw bytes; set data.token_dtype, for example to uint16")
        stored = np.dtype(dtype).newbyteorder("<")
        if len(value) % stored.itemsize:
            raise RelitError(f"'tokens' has {len(value)} bytes, which is no whole {dtype} array")
        return np.frombuffer(value, stored).astype(np.int64)
    try:
        ids = np.asarray(value)
    except ValueError:  # Nested lists of unequal length.
        ids = np.asarray(None)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise RelitError(f"'tokens' must be a flat list of whole numbers, not {value!r:.60}")
    return ids.astype(np.int64)


def check_ids(ids: np.ndarray, vocab_size: int | None) -> None:
    limit = vocab_size or np.iinfo(np.int32).max
    outside = np.flatnonzero((ids < 0) | (ids >= limit))
    if len(outside):
        raise RelitError(
            f"token {outside[0]} has the id {ids[outside[0]]}, outside the model's vocabulary of "
            f"{limit:,}; check the tokenizer that made it and token_dtype, or name new tokens in "
            "model.added_tokens"
        )
