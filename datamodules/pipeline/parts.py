"""Cutting checked records into the cache's parts, and fingerprinting their content."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

from relit.runtime.errors import RelitError
from relit.runtime.interruption import between_pieces
from relit.runtime.seeds import canonical_json

from ..sources.faults import BadRecord
from .cache import Part
from .checking import Outcome, Skipped, count_skipped
from .chunks import size_of
from .policy import Policy

# Checkpoints hold a fingerprint made of one hash per block of this many records, blank ones
# included. A block is one part of the cache, or several if its records are long.
BLOCK_RECORDS = 10_000
PART_BYTES = 2**24
_RECORDS_BETWEEN_PAUSES = 16


class _BlockHash:
    """Gives `digest(rows)` of a block's rows, which it sees a part at a time."""

    def __init__(self) -> None:
        self._hash, self._separator = hashlib.sha256(b"["), b""

    def update(self, rows: list[dict[str, Any]]) -> None:
        if rows:
            self._hash.update(self._separator)
            self._hash.update(canonical_json(list(map(_content, rows)))[1:-1].encode())
            self._separator = b", "

    def finish(self) -> str:
        self._hash.update(b"]")
        return self._hash.hexdigest()[:16]


def _content(row: dict[str, Any]) -> dict[str, Any]:
    # The origin is left out so that data may move between restarts. A classifier's `record_id`
    # and `label_name` add nothing to what is learned, and stored fingerprints do not cover them.
    content = row | {"origin": None}
    if "record_id" in content:
        del content["record_id"]
        content.pop("label_name", None)
    return content


def in_parts(outcomes: Iterable[Outcome], label: str, policy: Policy) -> Iterator[Part]:
    """A bad record takes no place in a block, so removing it from its file changes nothing."""
    rows: list[dict[str, Any]] = []
    part, block = Part([rows]), _BlockHash()
    in_block = size = good = bad = 0
    first_skipped: Skipped | None = None
    for number, outcome in enumerate(outcomes):
        if number % _RECORDS_BETWEEN_PAUSES == 0:
            between_pieces()
        if isinstance(outcome, dict):
            rows.append(outcome)
            # The cuts depend on the content alone, as the parts of the examples follow them.
            size += size_of(outcome) - len(outcome["origin"])
            good += 1
        elif isinstance(outcome, BadRecord):
            bad += 1
            policy.admit(outcome)
            policy.refuse_early(label, bad, good + bad, outcome)
            part.bad.append((outcome.origin, outcome.cause))
            continue
        else:
            first_skipped = first_skipped or outcome
            count_skipped(outcome, part.notes)
        in_block += 1
        if in_block == BLOCK_RECORDS or size >= PART_BYTES:
            block.update(rows)
            if in_block == BLOCK_RECORDS:
                part.fingerprint, block, in_block = block.finish(), _BlockHash(), 0
            yield part
            rows, size = [], 0
            part = Part([rows])
    if not (good or bad):
        why = f"; {first_skipped.counted_as}" if first_skipped else ""
        example = f", such as {first_skipped}" if first_skipped and first_skipped.cause else ""
        raise RelitError(f"{label} has no records{why}{example}")
    if in_block:
        block.update(rows)
        part.fingerprint = block.finish()
    if in_block or part.bad:
        yield part
