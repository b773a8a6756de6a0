import random

import numpy as np
import pytest
from torch.utils.data import ChainDataset, Subset

from relit import RelitError
from relit.datamodules import split_subsets
from relit.datamodules.splits import split_indices


@pytest.mark.parametrize(
    ("count", "ratios", "sizes"),
    [
        (101, [0.8, 0.1, 0.1], [81, 10, 10]),
        (101, [0.1, 0.15], [76, 10, 15]),
        (100, [0.7, 0.2, 0.1], [70, 20, 10]),
        (100, [0.29], [71, 29]),
        (100, [0.33, 0.56, 0.11], [33, 56, 11]),
        (10, [1 / 3] * 3, [4, 3, 3]),
        (10, [0.9, 1 - 0.9], [9, 1]),
        (10, [0, 0.5], [5, 0, 5]),
        (10, [1], [10]),
        (10, [], [10]),
        (0, [0.5, 0.5], [0, 0]),
    ],
)
def test_sizes(count, ratios, sizes):
    assert [len(subset) for subset in split_subsets(list(range(count)), ratios, 0)] == sizes


@pytest.mark.parametrize("ratios", [[-0.1, 0.5], [0.6, 0.5], [80, 20], [float("nan")], [1.000001]])
def test_impossible_ratios_are_refused(ratios):
    with pytest.raises(RelitError, match="split ratios"):
        split_subsets([1, 2, 3], ratios, 0)


def test_splits_are_disjoint_complete_sorted_and_sized_as_in_whole_numbers():
    rng = random.Random(0)
    for seed in range(500):
        count = rng.choice([rng.randrange(50), 100 * rng.randrange(50)])
        cuts = sorted(rng.choices(range(101), k=rng.randint(1, 4)) + [100] * (seed % 2))
        percents = np.diff([0, *cuts]).tolist()
        subsets = split_indices(count, [percent / 100 for percent in percents], seed)

        later = percents[1:] if cuts[-1] == 100 else percents
        assert [len(subset) for subset in subsets[1:]] == [count * p // 100 for p in later]
        assert sorted(np.concatenate(subsets)) == list(range(count))
        assert all((np.diff(subset) > 0).all() for subset in subsets)


def test_the_seed_alone_decides_and_every_item_is_as_likely():
    draws = [split_indices(20, [0.25], seed)[1] for seed in range(1000)]
    assert draws[7].tolist() == split_indices(20, [0.25], 7)[1].tolist() != draws[8].tolist()
    assert np.abs(np.bincount(np.concatenate(draws)) - 250).max() < 55  # four standard deviations


def test_data_sets_split_as_lists_do():
    import datasets

    items = list(range(100, 130))
    expected = split_subsets(items, [0.2, 0], 3)
    assert all(type(subset) is list for subset in expected)

    subsets = split_subsets(datasets.Dataset.from_dict({"x": items}), [0.2, 0], 3)
    assert all(isinstance(subset, datasets.Dataset) for subset in subsets)
    assert [list(subset["x"]) for subset in subsets] == expected

    subsets = split_subsets(Subset(items, range(30)), [0.2, 0], 3)
    assert all(isinstance(subset, Subset) for subset in subsets)
    assert [list(subset) for subset in subsets] == expected


@pytest.mark.parametrize("items", ["train.json", {"a": 1}, iter([1]), ChainDataset([])])
def test_what_has_no_positions_is_refused(items):
    with pytest.raises(RelitError, match="cannot split a"):
        split_subsets(items, [0.5], 0)
