"""Which examples each rank sees in each step: a pure function of seed, epoch and layout."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyarrow import compute

from relit.runtime.seeds import derive


@dataclass(frozen=True)
class StepLayout:
    batch_size: int
    accumulate: int = 1
    rank: int = 0
    world_size: int = 1

    def batch_count(self, examples: int) -> int:
        """Micro-batches per rank and epoch; the same on every rank."""
        return math.ceil(examples / (self.batch_size * self.world_size))


def epoch_order(examples: int, seed: int, epoch: int) -> np.ndarray:
    # RandomState's stream is frozen across NumPy releases; Generator's is not.
    return np.random.RandomState(divmod(derive(seed, "order", epoch), 2**32)).permutation(examples)


def longest_first(lists: pa.ChunkedArray) -> np.ndarray:
    """Longest first, so that a batch too large for memory fails at once."""
    return np.argsort(-compute.list_value_length(lists).to_numpy(), kind="stable")


def steps(
    order: np.ndarray | range, layout: StepLayout, start: int, stop: int
) -> Iterator[list[list[int]]]:
    """This rank's micro-batches `start` to `stop`, grouped by optimiser step.

    Step s covers order[s * G : (s + 1) * G] for global batch G, however G is laid out. The last
    micro-batch of an epoch is empty on a rank for which no example is left.
    """
    ranks = layout.world_size
    width = layout.batch_size * ranks
    while start < stop:
        end = min(stop, (start // layout.accumulate + 1) * layout.accumulate)
        yield [
            list(map(int, order[batch * width + layout.rank : (batch + 1) * width : ranks]))
            for batch in range(start, end)
        ]
        start = end
