"""Sampling in which each prompt's seed alone decides its text."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from relit.runtime.seeds import derive

_replacing = threading.RLock()


def row_generators(seeds: Sequence[int], device: torch.device) -> list[torch.Generator]:
    return [torch.Generator(device).manual_seed(derive(int(seed))) for seed in seeds]


@contextmanager
def seeded_multinomial(generators: Sequence[torch.Generator]) -> Iterator[None]:
    """Give each row of this thread's `torch.multinomial` calls a generator of its own.

    This is for the loops that remain transformers' own, such as sampling with beams. They take no
    generator, and run a user's logits processors before top-k and top-p, so the draw is the one
    place to step in. It is replaced because a `TorchFunctionMode` would slow every call to torch.
    """
    owner = threading.get_ident()

    def multinomial(*args: Any, **kwargs: Any) -> Tensor:
        if threading.get_ident() == owner:
            return draw(generators, *args, **kwargs)
        return stock(*args, **kwargs)

    with _replacing:
        stock, torch.multinomial = torch.multinomial, multinomial
        try:
            yield
        finally:
            torch.multinomial = stock


def draw(generators: Sequence[torch.Generator], probabilities: Tensor, num_samples: int) -> Tensor:
    """`torch.multinomial`, with a generator for each row."""
    # An exponential race, which a rounding difference between batches almost never changes.
    times = torch.empty(probabilities.shape, dtype=torch.float32, device=probabilities.device)
    for row, generator in zip(times.view(len(generators), -1).unbind(), generators, strict=True):
        row.exponential_(generator=generator)
    speeds, chosen = (probabilities / times.clamp_(min=1e-30)).topk(num_samples)
    # A NaN always wins. This check, like that of torch's own draw, does not wait for the device.
    torch._assert_async(~speeds.isnan().any(), "cannot sample: the model's probabilities are NaN")
    return chosen
