"""Which examples each rank sees in each step: a pure function of seed, epoch, layout and costs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from relit.runtime.seeds import derive

from .balancing import balanced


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


def longest_first(lengths: np.ndarray) -> np.ndarray:
    """Longest first, so that a batch too large for memory fails at once."""
    return np.argsort(-lengths, kind="stable")


@dataclass(frozen=True)
class Step:
    """What all ranks have in one optimiser step, or in one batch of an evaluation."""

    epoch: int
    positions: np.ndarray | range
    layout: StepLayout

    def micro_batches(self, costs: np.ndarray | None = None) -> list[list[int]]:
        """This rank's, balanced by the positions' `costs`, or else dealt out in turn.

        Every rank has as many. In an epoch's last step some are short, or empty.
        """
        positions, layout = self.positions, self.layout
        if costs is not None:
            places = balanced(costs, layout.batch_size, layout.rank, layout.world_size)
            return [[int(positions[place]) for place in batch] for batch in places]
        width = layout.batch_size * layout.world_size
        return [
            list(map(int, positions[start + layout.rank : start + width : layout.world_size]))
            for start in range(0, len(positions), width)
        ]


def steps(
    epoch: int, order: np.ndarray | range, layout: StepLayout, start: int, stop: int
) -> Iterator[Step]:
    """The optimiser steps that each rank's micro-batches `start` to `stop` make up.

    Step s covers order[s * G : (s + 1) * G] for global batch G, however G is laid out.
    """
    width = layout.batch_size * layout.world_size
    while start < stop:
        end = min(stop, (start // layout.accumulate + 1) * layout.accumulate)
        yield Step(epoch, order[start * width : end * width], layout)
        start = end
