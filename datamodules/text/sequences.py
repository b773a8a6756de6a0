"""The records of causal language modelling: checking them, and turning them into token ids."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from relit.runtime.errors import RelitError
from relit.tasks import long_texts
from relit.tasks.pairs import IGNORED
from relit.tasks.special_tokens import Frame, tidied
from relit.tasks.targets import check_positions, labelled
from relit.tasks.vocabulary import prompt_ids, word_tokenizer

from ..pipeline.checking import Skipped, as_text, list_from_cell, text_field
from .token_windows import TokenDtype, token_ids

SCHEMA = pa.schema(
    {
        "text": pa.large_string(),
        "tokens": pa.large_list(pa.int64()),
        "extended": pa.int64(),
        "is_target": pa.large_list(pa.bool_()),
        # From a file: its name, the kind of each word of a tree, and the notes that a piece lost.
        "name": pa.string(),
        "kinds": pa.large_binary(),
        "lost": pa.int64(),
    }
)
_EMPTY = {"text": None, "tokens": None, "extended": 0, "name": None, "kinds": None, "lost": 0}
_AT_ONCE = 200


def parse(record: dict[str, Any], dtype: TokenDtype | None, can_tokenise: bool) -> dict[str, Any]:
    """Where a record has both, `text` wins, unless it has `labels` of -100 for its `tokens`."""
    extended = as_text(record.get("extended") or 0, "the field 'extended'")
    if not (extended.isdecimal() and len(extended) < 10):
        raise RelitError(f"'extended' must be the index of a token, not {extended:.20}")
    row = _EMPTY | {"extended": int(extended)}
    text, tokens = record.get("text"), record.get("tokens")
    if text is None and tokens is None and ("text" in record or "tokens" in record):
        return row | ({"text": ""} if can_tokenise else {"tokens": token_ids([], dtype)})
    # A table has no other way to leave a field out than an empty cell.
    if isinstance(tokens, str) and not tokens:
        tokens = None if text is not None else []
    if (positions := _numbers(record.get("position_ids"))) is not None:
        check_positions(positions)
    if (labels := _numbers(record.get("labels"))) is not None and IGNORED in labels:
        if tokens is None:
            raise RelitError(
                "its 'labels' of -100 need the token ids that they belong to, in the field "
                "'tokens'; `columns: {tokens: input_ids}` takes them from another"
            )
        # Other records lack this key, since their stored fingerprints must not change.
        ids = token_ids(list_from_cell(tokens), dtype)
        return row | {"tokens": ids, "is_target": labelled(ids, labels)}
    if tokens is not None and not (can_tokenise and _filled(text)):
        return row | {"tokens": token_ids(list_from_cell(tokens), dtype)}
    if text is None:
        present = ", ".join(str(key) for key in record if record[key] is not None) or "none"
        raise RelitError(
            f"it needs the field 'text' or 'tokens' (it has: {present}); `columns` can rename one"
        )
    if not can_tokenise:
        raise RelitError("it has text, but there is no tokenizer; give the module `tokenizer`")
    return row | {"text": text_field(record, "text", allow_blank=True)}


def _numbers(value: Any) -> np.ndarray | None:
    """A list of numbers as an array. Anything else, such as a text's class, is not ours to read."""
    with suppress(ValueError):  # Nested lists may be of unequal length.
        array = np.asarray(list_from_cell(value))
        if array.ndim == 1 and array.size and array.dtype.kind in "iuf":
            return array
    return None


def _filled(text: Any) -> bool:
    return bool(text) if isinstance(text, str) else text is not None


def parse_file(record: dict[str, Any]) -> dict[str, Any]:
    if "fault" in record:
        raise Skipped("files that do not parse were skipped", record["fault"])
    return _EMPTY | record


def tokenised(
    records: list[dict[str, Any]], tokenizer: Any, ending: str
) -> Iterator[tuple[np.ndarray, bytes | None]]:
    """Each record's ids, and for a tree their kinds.

    Args:
        records: As `parse` gives them. Their `tokens` are taken as they are.
        tokenizer: For their `text`.
        ending: "eos" adds the end token, "open" leaves a prompt, and "as is" does neither.
    """
    texts = [record["text"] for record in records if record["tokens"] is None]
    rows: Iterator[tuple[np.ndarray, np.ndarray | None]] = iter(())
    if texts:
        rows = _text_ids(texts, tokenizer, ending, records[0]["kinds"] is not None)
    for record in records:
        if record["tokens"] is not None:
            yield np.asarray(record["tokens"], np.int64), None
            continue
        ids, offsets = next(rows)
        yield ids, None if offsets is None else _token_kinds(record, offsets).ljust(len(ids), b"\0")


def _text_ids(
    texts: list[str], tokenizer: Any, ending: str, with_offsets: bool
) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
    if ending == "open":
        yield from ((np.array(ids, np.int32), None) for ids in prompt_ids(tokenizer, texts))
        return
    frame, texts = Frame.of(tokenizer), tidied(texts, tokenizer)
    eos = tokenizer.eos_token_id if ending == "eos" else None

    def finished(ids: list[int]) -> np.ndarray:
        ids = frame.once(ids)
        return np.array(ids if eos is None or ids[-1:] == [eos] else [*ids, eos], np.int32)

    if with_offsets:
        encoded = (long_texts.ids_and_offsets(tokenizer, text) for text in texts)
        yield from ((finished(ids), offsets) for ids, offsets in encoded)
        return
    short = [text for text in texts if not long_texts.is_long(text, tokenizer)]
    rows = iter(long_texts.token_ids(tokenizer, short))
    for text in texts:
        if long_texts.is_long(text, tokenizer):
            yield _at_the_ends(finished, long_texts.id_array(tokenizer, text), 2 * len(frame)), None
        else:
            yield finished(next(rows)), None


def _at_the_ends(
    change: Callable[[list[int]], np.ndarray], ids: np.ndarray, reach: int
) -> np.ndarray:
    """Apply a change that looks only `reach` + 1 tokens into each end, without listing them all."""
    edge = reach + 1
    if len(ids) <= 2 * edge:
        return change(ids.tolist())
    ends = change([*ids[:edge].tolist(), -1, *ids[-edge:].tolist()])
    (gap,) = np.flatnonzero(ends == -1)
    return np.concatenate([ends[:gap], ids[edge:-edge], ends[gap + 1 :]])


def _token_kinds(record: dict[str, Any], offsets: np.ndarray) -> bytes:
    """Each token has the kind of the word that it ends in; special tokens have none."""
    word_ends = list(accumulate(len(word) + 1 for word in record["text"].split(" ")))
    ends = offsets[:, 1]
    kinds = np.frombuffer(record["kinds"], np.uint8)[np.searchsorted(word_ends, ends, "right")]
    return np.where(ends > 0, kinds, 0).astype(np.uint8).tobytes()


def commonest_words(records: Any, size: int) -> Any:
    """A tokenizer of the `size` commonest words, in an order that no file order can change."""
    counts: Counter[str] = Counter()
    for batch in records.select_columns("text").iter(_AT_ONCE):
        for text in batch["text"]:
            counts.update(text.split(" "))
    ranked = sorted(counts, key=lambda word: (-counts[word], word))
    return word_tokenizer(ranked[:size], {"words": "syntax trees"})
