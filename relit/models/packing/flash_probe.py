"""Tries the flash kernel on this card, forward and backward, before a model relies on it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils import _python_dispatch

from relit.models.packing import flash
from relit.models.packing.layout import PackedLayout
from relit.models.packing.probe import Mismatch, keeping_randomness
from relit.runtime.log import log


class _Variant(NamedTuple):
    """What selects the code that the kernel runs."""

    device: torch.device
    dtype: torch.dtype
    query_width: int
    value_width: int
    heads_per_key: int
    dropout: bool
    deterministic: bool


class _Case(NamedTuple):
    queries: list[int]
    keys: list[int]
    causal: bool = False
    window: flash.SlidingWindow | None = None


def _cases(longest: int) -> list[_Case]:
    lengths = [5, longest, 1, 12]
    return [
        _Case(lengths, lengths),
        _Case(lengths, lengths, causal=True),
        _Case(lengths, lengths, window=(3, 0)),
        _Case(lengths, lengths, window=(3, 3)),
        _Case(lengths, lengths[::-1]),
        _Case([1] * len(lengths), lengths),
    ]


# The kernel works in blocks of up to 128 tokens, so one example spans two.
_LONGEST = 140
# Reading a dropout mask takes a call for every few keys.
_LONGEST_WITH_DROPOUT = 16
_DROPOUT = 0.25
_KEY_HEADS = 2
# The relative error allowed, in units of the type's epsilon. Rounding explains less than 1.
_TOLERANCE = 4

_verdicts: dict[_Variant, bool] = {}


def kernel_works(query: Tensor, value: Tensor, dtype: torch.dtype, dropout: float) -> bool:
    """Whether the kernel is right for heads like these. A process tries each kind once."""
    variant = _Variant(
        query.device,
        dtype,
        query.shape[2],
        value.shape[2],
        query.shape[1] // value.shape[1],
        dropout > 0,
        torch.are_deterministic_algorithms_enabled()
        and not torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    if variant not in _verdicts:
        _verdicts[variant] = _probe(variant)
    return _verdicts[variant]


@torch.compiler.disable
def _probe(variant: _Variant) -> bool:
    try:
        with _isolated(variant.device):
            for case in _cases(_LONGEST_WITH_DROPOUT if variant.dropout else _LONGEST):
                _check(variant, case)
    except torch.OutOfMemoryError:
        raise  # It says nothing of the kernel, and a resumed run must choose as the first did.
    except Exception as error:
        log.warning(
            "the variable-length attention kernel failed its check in %s with heads of width %d%s "
            "(%s), so attention runs on padded batches. Results are right, but slower.",
            str(variant.dtype).removeprefix("torch."),
            variant.query_width,
            " and dropout" if variant.dropout else "",
            str(error).partition("\n")[0] or type(error).__name__,
        )
        return False
    return True


@contextmanager
def _isolated(device: torch.device) -> Iterator[None]:
    """Step out of the model's forward pass, which may be checkpointed, counted or gradient-free."""
    with (
        _python_dispatch._disable_current_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.set_multithreading_enabled(False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
        torch.autocast(device.type, enabled=False),
    ):
        yield


def _check(variant: _Variant, case: _Case) -> None:
    """Raise unless the kernel's output and gradients are those of the formula, in float64."""
    generator = torch.Generator().manual_seed(0)
    heads = _KEY_HEADS * variant.heads_per_key
    query, key, value, output_grad = (
        torch.randn(sum(lengths), count, width, generator=generator, device="cpu").to(variant.dtype)
        for lengths, count, width in [
            (case.queries, heads, variant.query_width),
            (case.keys, _KEY_HEADS, variant.query_width),
            (case.keys, _KEY_HEADS, variant.value_width),
            (case.queries, heads, variant.value_width),
        ]
    )
    scale = 1.5 * variant.query_width**-0.5  # Not the default, so that ignoring it shows.
    layouts = PackedLayout(case.queries, variant.device), PackedLayout(case.keys, variant.device)

    def kernel(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # Every call starts from the same random state, and so must drop the same weights.
        with keeping_randomness(variant.device):
            return flash.attend(
                query,
                key,
                value,
                *layouts,
                causal=case.causal,
                window=case.window,
                dropout=_DROPOUT * variant.dropout,
                scale=scale,
            )

    def upload(host: Tensor) -> Tensor:
        # Half of a wider tensor, as a model's heads are often views of one projection.
        return torch.stack([host, host], dim=1).to(variant.device)[:, 1]

    on_device = [upload(x) for x in (query, key, value, output_grad)]
    kept = None
    if variant.dropout:
        kept = _kept_weights(
            lambda v: kernel(on_device[0] * 0, on_device[1], upload(v)), case, value
        )
    actual = _with_gradients(kernel, *on_device)
    formula = partial(_formula, case, scale, kept)
    expected = _with_gradients(formula, *(x.double() for x in (query, key, value, output_grad)))
    names = ("output", "gradient for queries", "gradient for keys", "gradient for values")
    for name, found, wanted in zip(names, actual, expected, strict=True):
        error = float((found.double() - wanted).norm() / wanted.norm())
        if not error <= _TOLERANCE * torch.finfo(variant.dtype).eps:
            raise Mismatch(f"its {name} is off by {error:.1%}")
    if variant.deterministic and not all(
        map(torch.equal, actual, _with_gradients(kernel, *on_device))
    ):
        raise Mismatch("it is not deterministic")


def _with_gradients(attend: Callable[..., Tensor], *tensors: Tensor) -> list[Tensor]:
    """The output and the inputs' gradients, on the host. The last tensor is the output's."""
    inputs = [x.detach().requires_grad_() for x in tensors[:-1]]
    output = attend(*inputs)
    return [x.detach().cpu() for x in (output, *torch.autograd.grad(output, inputs, tensors[-1]))]


def _visible(case: _Case, queries: int, keys: int) -> Tensor:
    """[queries, keys] of one example, true where attention is allowed."""
    before, after = case.window or (queries, 0 if case.causal else keys)
    return torch.ones(queries, keys, dtype=torch.bool, device="cpu").tril(after).triu(-before)


def _kept_weights(attend_evenly: Callable[[Tensor], Tensor], case: _Case, value: Tensor) -> Tensor:
    """[queries, heads, longest key], true where dropout keeps a weight.

    Values that are one-hot in their position make each output a row of attention weights.
    """
    width = value.shape[2]
    positions = torch.cat([torch.arange(length, device="cpu") for length in case.keys])
    one_hot = torch.nn.functional.one_hot(positions, -(-max(case.keys) // width) * width)
    parts = one_hot[:, None].expand(-1, _KEY_HEADS, -1).to(value.dtype).split(width, dim=2)
    kept = torch.cat([attend_evenly(part).cpu() for part in parts], dim=2) > 0
    pairs = zip(case.queries, case.keys, strict=True)
    weights = kept.shape[1] * sum(int(_visible(case, *pair).sum()) for pair in pairs)
    dropped = 1 - int(kept.sum()) / weights
    # Seven standard deviations, so that chance never decides which kernel a run gets.
    if abs(dropped - _DROPOUT) > 7 * (_DROPOUT * (1 - _DROPOUT) / weights) ** 0.5:
        raise Mismatch(f"it drops {dropped:.0%} of the weights, not {_DROPOUT:.0%}")
    return kept


def _formula(
    case: _Case, scale: float, kept: Tensor | None, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """softmax(q kᵀ scale) v, example by example."""
    key, value = (x.repeat_interleave(query.shape[1] // _KEY_HEADS, dim=1) for x in (key, value))
    examples = zip(
        query.split(case.queries), key.split(case.keys), value.split(case.keys), strict=True
    )
    outputs = []
    for example, (q, k, v) in enumerate(examples):
        scores = torch.einsum("qhw,khw->qhk", q, k) * scale
        weights = scores.where(_visible(case, len(q), len(k))[:, None], -torch.inf).softmax(dim=2)
        if kept is not None:
            weights = weights * kept.split(case.queries)[example][..., : len(k)] / (1 - _DROPOUT)
        outputs.append(torch.einsum("qhk,khw->qhw", weights, v))
    return torch.cat(outputs)
