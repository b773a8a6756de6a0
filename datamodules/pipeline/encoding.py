"""Encoding cached records into examples, a bounded amount of text at a time."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from relit.runtime.errors import RelitError
from relit.runtime.interruption import between_pieces
from relit.runtime.progress import Progress

from ..sources.faults import BadRecord
from .cache import Part
from .checking import Encode, Row, encoded_alone
from .chunks import in_chunks
from .policy import Policy

CHUNK_RECORDS = 1000
# A fast tokenizer needs about 200 bytes of memory for each character that it is given.
_CHUNK_BYTES = 2**19


def example_parts(
    records: Any,
    chosen: np.ndarray | None,
    encode: Encode,
    split: str,
    policy: Policy,
    progress: Progress,
) -> Iterator[Part]:
    """One part for each part of `records`, from its `chosen` rows, which ascend.

    A part does its work only as its chunks are read, so one that is on disk costs nothing.
    """
    rows = np.arange(len(records)) if chosen is None else chosen

    def chunks(batch: pa.RecordBatch, first: int, done: int, part: Part) -> Iterator[list[Row]]:
        progress.skip_to(done)
        if chosen is not None:
            batch = batch.take(rows[done : np.searchsorted(rows, first + len(batch))] - first)
        for chunk in _as_rows(batch):
            between_pieces()
            examples, causes = _encoded(encode, chunk, split, part.notes, policy)
            part.bad += [(int(rows[done + at]), cause) for at, cause in causes.items()]
            yield examples
            done += len(chunk)
            progress.advance(len(chunk))

    first = 0
    for batch in records.data.table.to_batches():
        start, stop = np.searchsorted(rows, [first, first + len(batch)]).tolist()
        if stop > start:
            part = Part(())
            part.chunks = chunks(batch, first, start, part)
            yield part
        first += len(batch)


def _as_rows(batch: pa.RecordBatch) -> Iterator[list[Row]]:
    for start in range(0, len(batch), CHUNK_RECORDS):
        some = batch.slice(start, CHUNK_RECORDS)
        if some.nbytes <= _CHUNK_BYTES:  # Short records need not be measured one by one.
            yield some.to_pylist()
        else:
            yield from in_chunks(some.to_pylist(), CHUNK_RECORDS, _CHUNK_BYTES)


def _encoded(
    encode: Encode, records: list[Row], split: str, notes: Counter[str], policy: Policy
) -> tuple[list[Row], dict[int, str]]:
    """The records' examples, and by their place in `records` the causes of the bad ones."""
    own: Counter[str] = Counter()
    try:
        # The task gets copies, since it may change its records and then fail.
        examples = list(encode(list(map(dict, records)), split, own))
    except RelitError:
        pass
    else:
        notes.update(own)
        return examples, {}
    examples, causes = [], {}
    for at, record in enumerate(records):
        between_pieces()
        found = encoded_alone(encode, record, split, notes)
        if isinstance(found, BadRecord):
            policy.admit(found)
            causes[at] = found.cause
        else:
            examples += found
    return examples, causes
