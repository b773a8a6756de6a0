"""What the unpadded encoder and decoders share: choosing how to batch, and batching so."""

import inspect
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, Literal

import torch
from torch import Tensor, nn

from relit.models.packing.attention import PackedMask
from relit.models.packing.layout import PaddedRows, group_by_length
from relit.models.packing.mode import CannotPack
from relit.models.packing.probe import Mismatch, check_batching, check_long_row, probing
from relit.models.rotary import RotaryScaling
from relit.models.sharding import lockstep
from relit.runtime.log import log

Strategy = Literal["packed", "sorted", "equal"]
_MAX_PADDING = {"sorted": 0.1, "equal": 0.0}


class Unpadded(ABC):
    """Runs a model on real tokens only, in the fastest way that gives the right outputs.

    Attributes:
        strategy: None until the first call has tried these in turn on tiny inputs of its own.
            "packed" is one row with attention per example. "sorted" is sub-batches of similar
            length. "equal" is sub-batches of one length, for models that padding disturbs.
    """

    def __init__(self, model: nn.Module, packing: bool) -> None:
        self.model = model
        self.packing = packing
        self.strategy: Strategy | None = None
        self._rotary = RotaryScaling.of(model)

    @abstractmethod
    def _forward_packed(self, sides: Sequence[PaddedRows]) -> tuple[Tensor, ...]:
        """Outputs of one packed row: [tokens of the last side, ...]."""

    @abstractmethod
    def _forward_padded(self, sides: Sequence[PaddedRows]) -> tuple[Tensor, ...]:
        """Outputs of the stock model: [batch, length of the last side, ...]."""

    def _final(self, outputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """What the start-up check compares, given [tokens, ...] outputs."""
        return outputs

    def _run(self, sides: Sequence[PaddedRows]) -> tuple[Tensor, ...]:
        """Outputs at the last side's real tokens, example after example: [tokens, ...]."""
        if self.strategy is None:
            with probing(self.model, sides[0].ids.device):
                self.strategy = self._choose_strategy(sides)
        by_length = self.strategy == "equal" and lockstep.is_required()
        if self._rotary.constant_up_to is None and not by_length:
            return self._run_together(sides)
        # Examples share a call if they would get the same rotary frequencies alone.
        groups = defaultdict(list)
        for example, lengths in enumerate(zip(*(side.lengths for side in sides), strict=True)):
            groups[lengths if by_length else (*map(self._rotary.regime, lengths),)].append(example)

        def run(group: list[int]) -> tuple[Tensor, ...]:
            self._rotary.reset(self.model)
            return self._run_together([side.select(group) for side in sides])

        owed, examples = lockstep.calls_owed(len(groups)), [*chain(*groups.values())]
        outputs = _in_order([*map(run, groups.values())], examples, sides[-1].lengths)
        # These calls add nothing, but are part of the graph, so that backward makes them too.
        for _ in range(owed):
            outputs = tuple(x + (y * 0).sum() for x, y in zip(outputs, run([0]), strict=True))
        return outputs

    def _run_together(self, sides: Sequence[PaddedRows]) -> tuple[Tensor, ...]:
        assert self.strategy is not None
        if self.strategy == "packed":
            return self._forward_packed(sides)
        # Each call of a sharded network gathers all its layers, which costs more than padding.
        max_padding = 1.0 if lockstep.is_required() else _MAX_PADDING[self.strategy]
        return self._run_in_groups(sides, max_padding)

    def _run_in_groups(self, sides: Sequence[PaddedRows], max_padding: float) -> tuple[Tensor, ...]:
        lengths = sides[-1].lengths
        by_example = {}
        for group in group_by_length(sides, max_padding):
            outputs = self._forward_padded([side.select(group) for side in sides])
            for example, *rows in zip(group, *(x.unbind() for x in outputs), strict=True):
                by_example[example] = [row[: lengths[example]] for row in rows]
        in_order = (by_example[example] for example in range(len(lengths)))
        return tuple(torch.cat(parts) for parts in zip(*in_order, strict=True))

    def _choose_strategy(self, like: Sequence[PaddedRows]) -> Strategy:
        name = type(self.model).__name__

        def packed(sides: Sequence[PaddedRows]) -> tuple[Tensor, ...]:
            return self._final(self._forward_packed(sides))

        def padded(sides: Sequence[PaddedRows]) -> tuple[Tensor, ...]:
            return self._final(self._run_in_groups(sides, max_padding=1.0))

        why_not_packed = None
        if self.packing:
            try:
                check_batching(self.model, like, packed, alone=padded)
                check_long_row(self.model, like, self._forward_packed)
                return "packed"
            except Exception as error:
                why_not_packed = describe_failure(error)
        try:
            check_batching(self.model, like, padded, alone=padded)
        except Exception as error:
            log.warning(
                "%s cannot run padded (%s), so only examples of equal length run together. "
                "Results are right, but slower.",
                name,
                describe_failure(error),
            )
            return "equal"
        if why_not_packed:
            log.warning(
                "%s cannot run packed (%s), so it runs in sub-batches sorted by length. "
                "Results are right, but slower.",
                name,
                why_not_packed,
            )
        return "sorted"

    def _accepted(self, **arguments: Any) -> dict[str, Any]:
        """Those of the arguments that the model takes: a user's own may take few."""
        parameters = inspect.signature(self.model.forward).parameters
        if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            return arguments
        return {name: value for name, value in arguments.items() if name in parameters}


def _in_order(
    outputs: list[tuple[Tensor, ...]], examples: list[int], lengths: list[int]
) -> tuple[Tensor, ...]:
    """Join the [tokens, ...] outputs of several calls, which ran `examples` in that order."""
    sizes = [lengths[example] for example in examples]
    places = sorted(range(len(examples)), key=examples.__getitem__)
    pieces = (torch.cat(parts).split(sizes) for parts in zip(*outputs, strict=True))
    return tuple(torch.cat([piece[place] for place in places]) for piece in pieces)


def describe_failure(error: Exception) -> str:
    """One line on why a check failed."""
    if isinstance(error, torch.OutOfMemoryError):
        # It says nothing of the model, and a resumed run must choose as the first one did.
        raise error
    line = str(error).partition("\n")[0]
    if PackedMask.__name__ in line:  # it took the stand-in for a tensor
        return "it has its own attention code"
    return line if isinstance(error, CannotPack | Mismatch) else f"{type(error).__name__}: {line}"


def named_output(outputs: Any, name: str) -> Tensor:
    return outputs[name] if isinstance(outputs, Mapping) else getattr(outputs, name)
