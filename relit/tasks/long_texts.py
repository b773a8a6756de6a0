"""Tokenising texts of any length in bounded memory, with the result of tokenising them whole.

A fast tokenizer needs about 200 bytes for each character of a text. So a long one is tokenised in
overlapping pieces, which are joined where both give the same tokens, far from either's edge.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerFast

from relit.runtime.interruption import between_pieces

# These count characters.
PIECE = 2**18
OVERLAP = 2**12

# These are the columns of `in_pieces`. SEQUENCE is 0 or 1 in a pair, and -1 for a special token.
ID, TYPE, START, END, SEQUENCE = range(5)
_CALLS = ("__call__", "_encode_plus", "_convert_encoding")


def token_ids(
    tokenizer: Any, texts: list[str], side: str = "text", **options: Any
) -> list[list[int]]:
    """Each text's `input_ids`, uncut. `side` is "text" or "text_target"."""
    options |= {"verbose": False, "return_attention_mask": False, "return_token_type_ids": False}

    short = [text for text in texts if not is_long(text, tokenizer)]
    rows = iter(_whole_ids(tokenizer, short, side, options) if short else ())
    return [
        id_array(tokenizer, text, side, **options).tolist()
        if is_long(text, tokenizer)
        else next(rows)
        for text in texts
    ]


def id_array(tokenizer: Any, text: str, side: str = "text", **options: Any) -> np.ndarray:
    """One text's ids from a fast tokenizer, in a tenth of the memory of a list."""

    def encode(piece: str) -> Any:
        return tokenizer(**{side: piece}, **options | {"verbose": False}).encodings[0]

    return in_pieces(encode, text, [ID])[:, 0]


def _whole_ids(tokenizer: Any, texts: list[str], side: str, options: dict[str, Any]) -> Any:
    """Where transformers would only pass the texts on, its backend is spared the offsets."""
    kind = type(tokenizer)
    stock = (getattr(kind, name, 0) is getattr(PreTrainedTokenizerFast, name, 1) for name in _CALLS)
    if len(texts) == 1 or not all(stock) or hasattr(tokenizer, "_switch_to_target_mode"):
        return tokenizer(**{side: texts}, **options)["input_ids"]
    # This call sets the backend's truncation, padding and splitting of special tokens.
    tokenizer("", **options)
    special = options.get("add_special_tokens", True)
    encodings = tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=special)
    return [encoding.ids for encoding in encodings]


def ids_and_offsets(tokenizer: Any, text: str, **options: Any) -> tuple[list[int], np.ndarray]:
    """For a fast tokenizer. The offsets are [tokens, 2]."""

    def encode(piece: str) -> Any:
        return tokenizer(piece, verbose=False, **options).encodings[0]

    tokens = in_pieces(encode, text, [ID, START, END])
    return tokens[:, 0].tolist(), tokens[:, 1:]


def shortened(tokenizer: Any, text: str, tokens: int) -> str:
    """Enough of a text for the tokenizer to truncate it to `tokens` as it would the whole."""
    size = PIECE
    while size < len(text):
        kept = text[-size:] if tokenizer.truncation_side == "left" else text[:size]
        # The cut changes only the tokens near it.
        if len(tokenizer(kept, verbose=False)["input_ids"]) > tokens + OVERLAP:
            return kept
        size *= 2
    return text


def is_long(text: str, tokenizer: Any) -> bool:
    return len(text) > PIECE + OVERLAP and tokenizer.is_fast  # Pieces are joined by their offsets.


def in_pieces(
    encode: Callable[[str], Any], text: str, columns: Sequence[int] = range(5), sequence: int = 0
) -> np.ndarray:
    """[tokens, columns] of `encode(text)`, which is an Encoding with `text` as that `sequence`."""

    def tokens_of(start: int, stop: int) -> np.ndarray:
        tokens = _as_array(encode(text[start:stop]))
        tokens[tokens[:, SEQUENCE] == sequence, START : END + 1] += start
        return tokens

    done = []
    # `current` has the tokens of text[start:stop], of which the first `taken` are not wanted.
    start, stop, taken = 0, PIECE + OVERLAP, 0
    current = tokens_of(start, stop)
    while stop < len(text):
        between_pieces()
        following = tokens_of(stop - OVERLAP, stop + PIECE)
        middle = stop - OVERLAP * 3 // 4, stop - OVERLAP // 4
        left, right = (_within(tokens, sequence, *middle) for tokens in (current, following))
        if len(left) and np.array_equal(current[left], following[right]):
            done.append(current[taken : left[0], columns])
            start, stop, taken, current = stop - OVERLAP, stop + PIECE, right[0], following
        else:  # The overlap lies within one word or run. Doubling the piece keeps the time linear.
            stop += stop - start
            current = tokens_of(start, stop)
    return np.concatenate([*done, current[taken:, columns]])


def _as_array(encoding: Any) -> np.ndarray:
    tokens = np.empty((len(encoding), 5), np.int32)
    tokens[:, ID], tokens[:, TYPE] = encoding.ids, encoding.type_ids
    offsets = np.fromiter(chain.from_iterable(encoding.offsets), np.int32, 2 * len(encoding))
    tokens[:, START : END + 1] = offsets.reshape(-1, 2)
    tokens[:, SEQUENCE] = [-1 if number is None else number for number in encoding.sequence_ids]
    return tokens


def _within(tokens: np.ndarray, sequence: int, start: int, stop: int) -> np.ndarray:
    inside = (tokens[:, START] >= start) & (tokens[:, END] <= stop)
    return np.flatnonzero(inside & (tokens[:, SEQUENCE] == sequence))
