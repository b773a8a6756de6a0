"""How a text, or a pair of them, becomes a classifier's input: in training and in `classify`."""

from collections.abc import Sequence
from typing import Any

from relit.runtime.errors import RelitError
from relit.tasks.long_texts import shortened

# These entries of `DataInfo.task` are stored in exports' configs, so their names are a format.
MAX_LENGTH = "relit_max_length"
PUBLISHED_CLASSES = "relit_published_classes"
_DEFAULT_LENGTH = 512


def fitting_length(wanted: int | None, positions: int | None, tokenizer: Any) -> int:
    length = min(positions or _DEFAULT_LENGTH, _DEFAULT_LENGTH) if wanted is None else wanted
    if positions is not None and length > positions:
        raise RelitError(f"max_length is {length}, but the model reads only {positions}")
    if length < (least := tokenizer.num_special_tokens_to_add(pair=True) + 2):
        raise RelitError(f"max_length must be at least {least}, not {length}")
    return length


def encoded(
    tokenizer: Any, texts: Sequence[tuple[str, str | None]], max_length: int
) -> tuple[list[dict[str, list[int]]], int]:
    """The network's inputs for each (text, its pair or None), and how many of them were cut."""
    texts = [
        (shortened(tokenizer, text, max_length), pair and shortened(tokenizer, pair, max_length))
        for text, pair in texts
    ]
    # One token more shows which are too long, without holding all the tokens of a long one.
    rows = _truncated(tokenizer, texts, max_length + 1)
    long = [at for at, row in enumerate(rows) if len(row["input_ids"]) > max_length]
    for at, row in zip(
        long, _truncated(tokenizer, [texts[at] for at in long], max_length), strict=True
    ):
        rows[at] = row
    # A tokenizer that adds no special tokens makes nothing of a blank, which no network can read.
    stand_in = {"input_ids": [tokenizer.eos_token_id or 0], "token_type_ids": [0]}
    return [row if row["input_ids"] else {k: stand_in[k] for k in row} for row in rows], len(long)


def _truncated(
    tokenizer: Any, texts: Sequence[tuple[str, str | None]], max_length: int
) -> list[dict[str, list[int]]]:
    rows: dict[int, dict[str, list[int]]] = {}
    for sides in (1, 2):  # One call takes either single texts or pairs.
        if chosen := [at for at, one in enumerate(texts) if 1 + (one[1] is not None) == sides]:
            columns = ([texts[at][side] for at in chosen] for side in range(sides))
            found = tokenizer(*columns, truncation=True, max_length=max_length)
            names = [name for name in ("input_ids", "token_type_ids") if name in found]
            rows |= {at: {name: found[name][n] for name in names} for n, at in enumerate(chosen)}
    return [rows[at] for at in range(len(texts))]
