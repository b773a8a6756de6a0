"""Which of a step's examples go to which rank and micro-batch, given their costs."""

import itertools
import random
from collections import Counter

import numpy as np
import pytest

from relit.datamodules.pipeline.balancing import balanced


def by_rank(costs, batch_size, ranks):
    return [balanced(np.array(costs), batch_size, rank, ranks) for rank in range(ranks)]


def totals(costs, batch_size, ranks):
    shares = by_rank(costs, batch_size, ranks)
    return [sum(costs[index] for batch in batches for index in batch) for batches in shares]


def test_each_example_goes_once_and_no_micro_batch_grows():
    rng = random.Random(0)
    for _ in range(300):
        batch_size, ranks = rng.choice([1, 2, 3, 4, 40]), rng.choice([1, 2, 3, 5, 20])
        width = batch_size * ranks
        count = rng.choice([rng.randint(1, 4) * width, rng.randint(1, 4 * width)])
        costs = [rng.choice([0, 1, rng.randrange(50), rng.randrange(10**9)]) for _ in range(count)]
        shares = by_rank(costs, batch_size, ranks)
        batches = [batch for share in shares for batch in share]
        assert sorted(itertools.chain(*batches)) == list(range(count))
        assert {len(share) for share in shares} == {-(-count // width)}, "DDP would hang"
        assert max(map(len, batches)) <= batch_size
        # No rank is idle while another has two examples.
        assert sum(any(share) for share in shares) == min(ranks, count)


def test_two_ranks_come_close_to_the_best_of_all_choices():
    rng, ours, best = random.Random(0), 0, 0
    for _ in range(200):
        costs = [int(rng.expovariate(1 / 100)) + 1 for _ in range(8)]
        ours += max(totals(costs, 4, 2))
        halves = map(sum, itertools.combinations(costs, 4))
        best += min(max(half, sum(costs) - half) for half in halves)
    assert best <= ours < 1.005 * best


@pytest.mark.parametrize(
    ("ranks", "batch_size", "accumulate"), [(8, 4, 1), (8, 1, 8), (1, 4, 8), (32, 16, 4)]
)
def test_ranks_and_micro_batches_get_like_totals(ranks, batch_size, accumulate):
    rng, waited, peaks = np.random.default_rng(0), [], []
    for _ in range(10):
        costs = rng.integers(1, 200, ranks * batch_size * accumulate)
        loads = np.array([[costs[b].sum() for b in s] for s in by_rank(costs, batch_size, ranks)])
        assert (np.diff(loads) <= 0).all()
        waited.append(loads.sum(axis=1).max() / loads.sum(axis=1).mean())
        peaks.append(loads.max() / max(loads.mean(), costs.max()))
    assert np.mean(waited) < 1.02 and np.mean(peaks) < 1.02


@pytest.mark.parametrize("batch_size", [1, 3])
def test_no_rank_is_given_the_longest_examples_more_often(batch_size):
    # A rank judges the share of bad records by its own, and those may be the longest.
    rng, holders = np.random.default_rng(0), Counter()
    for _ in range(400):
        costs = rng.permutation(4 * batch_size) + 1
        shares = by_rank(costs, batch_size, 4)
        holders.update(rank for rank, (batch,) in enumerate(shares) if costs.argmax() in batch)
    assert all(70 < holders[rank] < 130 for rank in range(4))


def test_the_assignment_is_fixed_for_good():
    # A run that resumes under a later release must go on with the same micro-batches.
    costs = [number**3 % 101 for number in range(22)]
    assert by_rank(costs, 4, 3) == [
        [[1, 3, 19, 20], [0, 11, 16, 17]],
        [[2, 4, 18], [5, 9, 12, 13]],
        [[6, 7, 14, 21], [8, 10, 15]],
    ]
    many = np.arange(40 * 2 * 20) ** 3 % 10_007
    assert [sum(batch) for batch in balanced(many, 20, 7, 40)] == [17854, 14510]
