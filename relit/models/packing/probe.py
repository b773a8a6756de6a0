"""Tiny inputs, and comparisons of their outputs, that tell how a model may be batched."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor, nn

from relit.models.packing.layout import PaddedRows

# Maps each side's rows to outputs at the last side's real tokens: [tokens, ...].
Run = Callable[[Sequence[PaddedRows]], tuple[Tensor, ...]]

# Unsorted, and unlike between source and target, so that no mix-up can cancel out.
_LENGTHS = ([5, 2, 8, 3], [3, 7, 2, 6])
# A packed row outgrows the table of positions. The probe does too, where that is cheap.
_LONGEST_ROW = 600


class Mismatch(Exception):
    """Two ways to run the same examples disagree."""


def keeping_randomness(device: torch.device) -> AbstractContextManager[None]:
    """Put the host's and the device's random generators back after the block."""
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)


@contextmanager
def probing(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Run a model deterministically, leaving no trace in it or in the random generators."""
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        with (
            # A buffer that the model cached in inference mode could not be trained with later.
            torch.inference_mode(False),
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),
            # A leak can hide in 16-bit rounding. `flash_probe` checks the kernel of that precision.
            torch.autocast(device.type, enabled=False),
            keeping_randomness(device),
        ):
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def probe_rows(model: nn.Module, like: Sequence[PaddedRows], seed: int = 0) -> list[PaddedRows]:
    """Four short examples with the same fields as `like`, on its device."""
    generator = torch.Generator().manual_seed(seed)
    vocabulary = _vocabulary_size(model)
    sides = []
    for side, lengths in zip(like, _LENGTHS, strict=False):
        shape = (len(lengths), max(lengths))
        tensors = {k: v.new_zeros(*shape, *v.shape[2:]) for k, v in side.tensors.items()}
        # Special tokens gather at either end of a vocabulary.
        ids = torch.randint(vocabulary // 4, vocabulary * 3 // 4 + 1, shape, generator=generator)
        sides.append(PaddedRows({**tensors, "input_ids": ids.to(side.ids)}, lengths))
    return sides


def check_batching(model: nn.Module, like: Sequence[PaddedRows], run: Run, alone: Run) -> None:
    """Raise unless `run` gives each example of a batch the outputs that it gets `alone`."""
    sides = probe_rows(model, like)
    examples = list(range(len(sides[0].lengths)))
    singles = [alone([side.select([example]) for side in sides]) for example in examples]
    expected = [torch.cat(parts) for parts in zip(*singles, strict=True)]
    outputs = run(sides)
    for actual, wanted in zip(outputs, expected, strict=True):
        check_close(model, actual, wanted)

    # In a freshly initialised model a leak can be as small as rounding. Equal shapes round alike,
    # though, so replacing all tokens but one example's must leave that example's outputs alone.
    kept = 1
    others = probe_rows(model, like, seed=1)
    for side, other in zip(sides, others, strict=True):
        other.ids[kept, : side.lengths[kept]] = side.ids[kept, : side.lengths[kept]]
    for before, after in zip(outputs, run(others), strict=True):
        before, after = (x.float().split(sides[-1].lengths)[kept] for x in (before, after))
        if not (before - after).abs().max() <= 1e-5 * before.abs().max():
            raise Mismatch("an example's outputs depend on the tokens around it")


def check_long_row(model: nn.Module, like: Sequence[PaddedRows], run: Run) -> None:
    """Raise unless outputs stay the same in a row longer than any single input may be."""
    limit = getattr(getattr(model, "config", None), "max_position_embeddings", None)
    if isinstance(limit, int) and 0 < limit <= _LONGEST_ROW:
        sides = probe_rows(model, like)
        examples = list(range(len(sides[0].lengths)))
        repeats = limit // sum(sides[0].lengths) + 1
        long = run([side.select(examples * repeats) for side in sides])
        for actual, wanted in zip(long, run(sides), strict=True):
            check_close(model, actual[-len(wanted) :], wanted)


def check_close(model: nn.Module, actual: Tensor, expected: Tensor) -> None:
    """Raise if [tokens, ...] outputs differ by more than the model's precision explains."""
    if actual.shape != expected.shape:
        raise Mismatch(f"outputs have shape {list(actual.shape)}, not {list(expected.shape)}")
    rounding = _rounding_error(model, actual.device)
    actual, expected = actual.float(), expected.float()
    # Measured against how outputs vary between tokens, which a large bias cannot inflate.
    spread = (expected - expected.mean(0)).abs().max()
    if not spread > 0:
        raise Mismatch("its outputs are constant or not finite, so they cannot be compared")
    error = (actual - expected).abs().max()
    if not error <= 3e-4 * spread + 16 * rounding * expected.abs().max():
        raise Mismatch(f"outputs are off by {error:.2g}")


def _rounding_error(model: nn.Module, device: torch.device) -> float:
    dtypes = {torch.float32, *(p.dtype for p in model.parameters() if p.is_floating_point())}
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    # TF32 has the mantissa of float16.
    reduced = {"tf32": torch.float16, "bf16": torch.bfloat16}
    dtypes.add(reduced.get(backend.matmul.fp32_precision, torch.float32))
    return max(torch.finfo(dtype).eps for dtype in dtypes)


def _vocabulary_size(model: nn.Module) -> int:
    size = getattr(getattr(model, "config", None), "vocab_size", None)
    tables = [m.num_embeddings for m in model.modules() if isinstance(m, nn.Embedding)]
    # Ids beyond a table would poison a CUDA context, so without a config fit the smallest.
    return size if isinstance(size, int) else min(tables, default=2)
