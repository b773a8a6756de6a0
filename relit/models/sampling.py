"""Sampling in which each prompt's seed alone decides its text."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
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
    mode, is_on = _SeededDraws(seeds, device), False
    with ExitStack() as stack:

        def switch_on(_: Tensor, scores: Tensor) -> Tensor:
            nonlocal is_on
            if not is_on:
                stack.enter_context(mode)
                is_on = True
            return scores

        def switch_off(*_: Any, **__: Any) -> bool:
            nonlocal is_on
            stack.close()
            is_on = False
            return False

        yield settings | {
            "logits_processor": [*(settings.get("logits_processor") or ()), switch_on],
            "stopping_criteria": [switch_off, *(settings.get("stopping_criteria") or ())],
        }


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
