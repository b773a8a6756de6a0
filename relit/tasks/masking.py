"""What pixel models must fill in: masks over tokens and patches.

Each function is pure given its Generator. Seed that from (seed, epoch, example) in training, and
from the example alone in evaluation, so that every evaluation sees the same masks.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from fractions import Fraction

import numpy as np

from relit.runtime.errors import RelitError

MASK_TOKEN = "<mask>"
SPAN_WEIGHTS = (0.2, 0.2, 0.2, 0.2, 0.1, 0.1)  # For lengths 1 to 6.
_MAX_REJECTIONS = 100


def mask_tokens(
    tokens: Sequence[int] | np.ndarray,
    ratio: float,
    rng: np.random.Generator,
    *,
    mask_id: int,
    special_ids: Collection[int] = (),
) -> np.ndarray:
    """Turn each ordinary token into `mask_id` with probability `ratio`, and merge adjacent masks.

    Decode the result in one call to get the text to draw. `mask_id` must decode to MASK_TOKEN:
    if the tokenizer lacks it, add it to a copy that is used only for this, as no model sees the id.
    """
    _check_ratio(ratio)
    ids = np.array(tokens, np.int64)
    masked = (rng.random(len(ids)) < ratio) & ~np.isin(ids, list(special_ids))
    ids[masked] = mask_id
    repeated = np.zeros_like(masked)
    repeated[1:] = masked[1:] & masked[:-1]
    return ids[~repeated]


def target_length(tokens: int, drawn_tokens: int, complete_tokens: int) -> int:
    """How many of the original, unmasked `tokens` to keep as the target of a masked text.

    Masking hides which tokens reached the image, so the target is cut in proportion.

    Args:
        tokens: The number of original tokens.
        drawn_tokens: The number of tokens in `Drawing.text`.
        complete_tokens: The number of tokens in `TextRenderer.prepare(masked_text)`.
    """
    # Half a word can take more tokens than the whole, so the drawn count may be the larger.
    return tokens if drawn_tokens >= complete_tokens else tokens * drawn_tokens // complete_tokens


def masked_count(patches: int, ratio: float) -> int:
    """patches − floor(patches × (1 − ratio)), without the float error in, say, 10 × (1 − 0.9)."""
    _check_ratio(ratio)
    return patches - math.floor(patches * (1 - Fraction(ratio).limit_denominator(10**6)))


def uniform_mask(patches: int, ratio: float, rng: np.random.Generator) -> np.ndarray:
    """For photos: bool, (patches,), true at `masked_count` places chosen uniformly."""
    return rng.permutation(patches) < masked_count(patches, ratio)


def span_mask(
    patches: int,
    ratio: float,
    rng: np.random.Generator,
    span_weights: Sequence[float] = SPAN_WEIGHTS,
) -> np.ndarray:
    """For text: bool, (patches,), true at `masked_count` places that form short spans.

    A span of length L needs L unmasked patches on each side. When spans no longer fit, single
    patches make up the count. `span_weights` are the relative chances of lengths 1, 2 and so on.
    """
    remaining = masked_count(patches, ratio)
    if min(span_weights, default=0) < 0 or not sum(span_weights) > 0:
        raise RelitError(f"span weights must be 0 or more, and not all 0: {list(span_weights)}")
    flags = bytearray(patches)  # Far quicker than numpy on slices this short.
    spans, rejections = _spans(patches, span_weights, rng), 0
    while remaining and rejections < _MAX_REJECTIONS:
        start, length = next(spans)
        stop = start + length
        added = flags.count(0, start, stop)
        crowded = 1 in flags[max(start - length, 0) : start] or 1 in flags[stop : stop + length]
        if crowded or stop > patches or not 0 < added <= remaining:
            rejections += 1
        else:
            flags[start:stop] = b"\1" * length
            remaining, rejections = remaining - added, 0
    mask = np.frombuffer(flags, np.bool_)
    if remaining:
        mask[rng.choice(np.flatnonzero(~mask), remaining, replace=False)] = True
    return mask


def _spans(
    patches: int, weights: Sequence[float], rng: np.random.Generator
) -> Iterator[tuple[int, int]]:
    """Endless (start, length) candidates, drawn in blocks because each call to numpy is slow."""
    chances = np.divide(weights, sum(weights))
    while True:
        lengths = rng.choice(len(weights), 64, p=chances) + 1
        starts = rng.integers(np.maximum(patches - lengths, 0), endpoint=True)
        yield from zip(starts.tolist(), lengths.tolist(), strict=True)


def _check_ratio(ratio: float) -> None:
    if not 0 <= ratio <= 1:
        raise RelitError(f"a mask ratio must be from 0 to 1, not {ratio}")
