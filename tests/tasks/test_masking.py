from itertools import groupby

import numpy as np
import pytest
from numpy.random import default_rng

from relit import RelitError
from relit.tasks.masking import mask_tokens, masked_count, span_mask, target_length, uniform_mask


def runs(mask):
    return [(bool(value), len(list(group))) for value, group in groupby(mask)]


def test_worked_numbers():
    assert target_length(256, 200, 250) == 204
    assert [target_length(256, drawn, 250) for drawn in (0, 250, 251)] == [0, 256, 256]
    assert target_length(0, 0, 0) == 0
    assert masked_count(511, 0.10) == 52
    assert masked_count(196, 0.75) == 147


def test_counts_equal_integer_arithmetic():
    for patches in (1, 10, 100, 511):
        for percent in range(101):
            expected = patches - patches * (100 - percent) // 100
            assert masked_count(patches, percent / 100) == expected


def test_token_masks_merge_and_spare_special_tokens():
    masked = mask_tokens([0, 5, 6, 2, 7, 2], 1, default_rng(0), mask_id=9, special_ids={0, 2})
    assert masked.tolist() == [0, 9, 2, 9, 2]
    assert mask_tokens([5, 6], 0, default_rng(0), mask_id=9).tolist() == [5, 6]
    assert mask_tokens([], 0.5, default_rng(0), mask_id=9).tolist() == []


def test_tokens_are_masked_independently():
    tokens = np.arange(100_000)
    masked = mask_tokens(tokens, 0.25, default_rng(0), mask_id=-1)
    assert tokens.min() == 0, "the input must be left alone"
    kept = set(masked.tolist())
    expected = [key for key, _ in groupby(t if t in kept else -1 for t in tokens.tolist())]
    assert masked.tolist() == expected
    assert (masked >= 0).sum() == pytest.approx(75_000, rel=0.01)
    assert (masked < 0).sum() == pytest.approx(100_000 * 0.25 * 0.75, rel=0.02)


@pytest.mark.parametrize("draw", [span_mask, uniform_mask])
@pytest.mark.parametrize("patches", [0, 1, 3, 7, 196, 511])
@pytest.mark.parametrize("ratio", [0, 0.1, 0.25, 0.75, 1])
def test_masks_are_exact_and_repeatable(draw, patches, ratio):
    for seed in range(5):
        mask = draw(patches, ratio, default_rng(seed))
        assert (mask.dtype, mask.shape) == (bool, (patches,))
        assert mask.sum() == masked_count(patches, ratio)
        assert np.array_equal(mask, draw(patches, ratio, default_rng(seed)))


def test_spans_are_short_apart_and_everywhere():
    masks = np.array([span_mask(511, 0.1, default_rng(seed)) for seed in range(2000)])
    lengths = []
    for mask in masks[:500]:
        parts = runs(mask)
        lengths += [length for value, length in parts if value]
        for (value, left), (_, gap), (_, right) in zip(parts, parts[1:], parts[2:], strict=False):
            assert not value or gap >= min(left, right)
    shares = np.bincount(lengths)[1:] / len(lengths)
    # Long spans are rejected more often, so the shares lean a little to the short ones.
    assert shares == pytest.approx([0.2, 0.2, 0.2, 0.2, 0.1, 0.1], abs=0.06)
    assert masks.any(axis=0).all()


def test_span_masks_match_a_plain_loop():
    def plain(rng):
        masked = set()
        while len(masked) < 12:
            length = rng.choice([1, 1, 2, 2, 3, 3, 4, 4, 5, 6], 1)[0]
            start = rng.integers(120 - length + 1)
            span = set(range(start, start + length))
            near = set(range(start - length, start + 2 * length)) - span
            if not near & masked and len(masked | span) <= 12:
                masked |= span
        return np.isin(np.arange(120), list(masked))

    def shares(draw):
        lengths = [n for seed in range(2000) for on, n in runs(draw(default_rng(seed))) if on]
        return np.bincount(lengths)[1:] / len(lengths)

    assert shares(lambda rng: span_mask(120, 0.1, rng)) == pytest.approx(shares(plain), abs=0.02)


def test_photo_masks_are_uniform():
    rng = default_rng(0)
    shares = np.mean([uniform_mask(196, 0.75, rng) for _ in range(4000)], axis=0)
    assert shares == pytest.approx(0.75, abs=0.03)


def test_bad_settings():
    with pytest.raises(RelitError, match="from 0 to 1, not 25"):
        span_mask(511, 25, default_rng(0))
    with pytest.raises(RelitError, match="span weights"):
        span_mask(511, 0.1, default_rng(0), [0, 0])
