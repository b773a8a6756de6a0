"""Spreading a step's examples over ranks and micro-batches, so that no rank waits for another.

Every micro-batch keeps its number of examples, and only their choice changes. A poor estimate of
the costs therefore wastes time, but never memory. Each rank works the same whole numbers out by
itself. A stopped run has to go on as it began, so any change here needs a new stored name.
"""

import heapq
import math

import numpy as np

# These bound the search for swaps, whose time then depends neither on the ranks nor on the batch.
_MOST_SWAPS = 8
_MOST_PARTNERS = 16
_MOST_CANDIDATES = 16


def balanced(costs: np.ndarray, batch_size: int, rank: int, world_size: int) -> list[list[int]]:
    """A rank's micro-batches, the costliest first, as ascending indices into a step's `costs`."""
    examples = len(costs)
    batches = math.ceil(examples / (batch_size * world_size))
    # An epoch's last step is filled up with vacancies, which are all that costs nothing.
    slots = np.zeros(world_size * batches * batch_size, np.int64)
    slots[:examples] = np.maximum(costs, 1)
    shares = _even_groups(slots, world_size)  # [ranks, batches * batch_size]
    # Ranks go by their first example, so that none is given the longest more often than another.
    mine = np.sort(shares[shares.min(axis=1).argsort()[rank]])
    groups = mine[_even_groups(slots[mine], batches)]  # [batches, batch_size]
    # Sharded ranks meet in every micro-batch, and then have like costs there.
    groups = groups[np.argsort(-slots[groups].sum(axis=1), kind="stable")]
    return [sorted(slot for slot in group if slot < examples) for group in groups.tolist()]


def _even_groups(costs: np.ndarray, count: int) -> np.ndarray:
    """[count, len(costs) / count] indices into `costs`, whose rows have near-equal totals."""
    if count == 1:
        return np.arange(len(costs))[None]
    groups = _costliest_first(costs, count)
    for _ in range(_MOST_SWAPS):
        if not _relieve_heaviest(costs, groups):
            break
    return groups


def _costliest_first(costs: np.ndarray, count: int) -> np.ndarray:
    """Give each index, from the costliest down, to the lightest group that has room."""
    groups: list[list[int]] = [[] for _ in range(count)]
    size, with_room = len(costs) // count, [(0, number) for number in range(count)]
    order = np.argsort(-costs, kind="stable")
    for index, cost in zip(order.tolist(), costs[order].tolist(), strict=True):
        total, number = with_room[0]
        groups[number].append(index)
        if len(groups[number]) < size:
            heapq.heapreplace(with_room, (total + cost, number))
        else:
            heapq.heappop(with_room)
    return np.array(groups)


def _relieve_heaviest(costs: np.ndarray, groups: np.ndarray) -> bool:
    """Make the best swap between the heaviest group and a light one. False if none helps."""
    totals = costs[groups].sum(axis=1)
    heaviest, partners = totals.argmax(), np.argsort(totals, kind="stable")[:_MOST_PARTNERS]
    candidates = groups[:, :: math.ceil(groups.shape[1] / _MOST_CANDIDATES)]  # It is a view.
    # [partners, the heaviest's candidates, the partner's candidates]
    moved = costs[candidates[heaviest]][:, None] - costs[candidates[partners]][:, None, :]
    gaps = (totals[heaviest] - totals[partners])[:, None, None]
    relief = np.minimum(moved, gaps - moved)
    if relief.max() <= 0:
        return False
    partner, given, taken = np.unravel_index(relief.argmax(), relief.shape)
    own, other = (heaviest, given), (partners[partner], taken)
    candidates[own], candidates[other] = candidates[other], candidates[own]
    return True
