"""Sampling in which each prompt's seed alone decides its text."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from relit.runtime.seeds import derive


@contextmanager
def seeded_rows(
    settings: dict[str, Any], seeds: Sequence[int], device: torch.device
) -> Iterator[dict[str, Any]]:
    """Give the settings under which `generate` draws each row from a generator of its own.

    A mode slows every torch call, so it is on only from the processing of a step's logits to the
    check for stopping, and off while the model runs.
    """
    if not settings.get("do_sample"):
        yield settings
        return
    switch = _Switch(_SeededDraws(seeds, device))
    try:
        yield settings | {
            "logits_processor": [*(settings.get("logits_processor") or ()), switch],
            "stopping_criteria": [switch.turn_off, *(settings.get("stopping_criteria") or ())],
        }
    finally:
        switch.turn_off()


class _Switch:
    """A logits processor that turns a mode on, with a stopping criterion that turns it off."""

    def __init__(self, mode: TorchFunctionMode) -> None:
        self._mode, self._is_on = mode, False

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if not self._is_on:
            self._mode.__enter__()
            self._is_on = True
        return scores

    def turn_off(self, *_: Any, **__: Any) -> bool:
        if self._is_on:
            self._mode.__exit__(None, None, None)
            self._is_on = False
        return False


class _SeededDraws(TorchFunctionMode):
    """Gives each row of `torch.multinomial` its own generator.

    `generate` takes no generator, and runs a user's logits processors before top-k and top-p, so
    the draw itself is the one place that serves every kind of sampling, beams included.
    """

    def __init__(self, seeds: Sequence[int], device: torch.device) -> None:
        super().__init__()
        self._generators = [torch.Generator(device).manual_seed(derive(int(s))) for s in seeds]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (self._draw if func is torch.multinomial else func)(*args, **kwargs or {})

    def _draw(self, probabilities: Tensor, num_samples: int) -> Tensor:
        # An exponential race, which a rounding difference between batches almost never changes.
        times = torch.empty(probabilities.shape, dtype=torch.float32, device=probabilities.device)
        rows = times.view(len(self._generators), -1)
        for row, generator in zip(rows, self._generators, strict=True):
            row.exponential_(generator=generator)
        return (probabilities / times.clamp_(min=1e-30)).topk(num_samples).indices
