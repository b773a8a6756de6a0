"""Stand-ins for two torch operations that are slow on a CPU. Other devices get torch's own."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

# Below these sizes the Python around a stand-in costs more than it saves.
_MIN_MULTIPLICATIONS = 2**22
_MIN_DROPOUT_ELEMENTS = 2**12


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, through oneDNN where that is faster than MKL."""
    if _suits_onednn(inputs, weight):
        return _OneDnnLinear.apply(inputs, weight, bias)
    return nn.functional.linear(inputs, weight, bias)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right, for a float32 total."""
    if left.dtype == total.dtype and not _suits_onednn(left, right.T):
        total.addmm_(left, right)
    else:
        total += linear(left, right.T)


def dropout(inputs: Tensor, share: float) -> Tensor:
    """Training-mode dropout, with a mask that is quicker to draw and is kept in a byte."""
    if is_plain(inputs) and 0 < share < 1 and inputs.numel() >= _MIN_DROPOUT_ELEMENTS:
        # Seeded from torch's generator, which is the one that resuming and checkpointing restore.
        source = np.random.SFC64(int(torch.randint(2**62, ())))
        draws = source.random_raw((inputs.numel() + 1) // 2).view(np.uint32)[: inputs.numel()]
        kept = torch.from_numpy(draws >= int(share * 2**32)).view(torch.uint8)
        return _Masked.apply(inputs, kept.view(inputs.shape), 1 / (1 - share))
    return nn.functional.dropout(inputs, share)


def is_plain(tensor: Tensor) -> bool:
    """On a CPU, outside compiling, tracing and torch.func, and neither sharded nor quantised."""
    return (
        not torch.compiler.is_compiling()
        and not torch.jit.is_tracing()
        and not _may_be_transformed()
        and tensor.is_cpu
        and type(tensor) in (Tensor, nn.Parameter)
    )


def install(model: nn.Module) -> None:
    """Give the stand-ins to a model's stock layers. Its classes and weights stay as they are."""
    for layer in model.modules():
        if type(layer) in _FORWARDS and "forward" not in vars(layer):
            layer.forward = partial(_FORWARDS[type(layer)], layer)


def uninstall(model: nn.Module) -> None:
    for layer in model.modules():
        if getattr(vars(layer).get("forward"), "func", None) in _FORWARDS.values():
            del layer.forward


def _may_be_transformed() -> bool:
    """Only a private name tells of torch.func, so in a torch without it the stand-ins stay off."""
    is_active = getattr(torch._C, "_are_functorch_transforms_active", None)
    return is_active is None or is_active()


@cache
def _mkl_is_slow() -> bool:
    """MKL, which torch multiplies with, leaves AVX-512 unused on AMD's processors."""
    cpu = torch.cpu.get_capabilities()
    is_amd = "AMD" in cpu.get("cpu_name", "")
    return is_amd and cpu.get("avx512_f", False) and torch.backends.mkldnn.is_available()


def _suits_onednn(inputs: Tensor, weight: Tensor) -> bool:
    return (
        is_plain(inputs)
        and is_plain(weight)
        and inputs.numel() * len(weight) >= _MIN_MULTIPLICATIONS
        and inputs.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and bool(torch.backends.mkldnn.enabled)
        and _mkl_is_slow()
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")  # A private name, which may go.
    )


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        # Other strides would send oneDNN to its unoptimised reference code.
        dense = weight if weight.T.is_contiguous() else weight.contiguous()
        bias = None if bias is None else bias.contiguous()
        output = torch.ops.mkldnn._linear_pointwise(inputs, dense, bias, "none", [], "")
        return output.detach()  # It may be a view, which autograd would not let change in place.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        for_inputs, for_weight, for_bias = ctx.needs_input_grad
        rows, grad_rows = (x.reshape(-1, x.shape[-1]) for x in (inputs, grad))  # [tokens, width]
        weight_grad = None
        if for_weight and weight.is_contiguous():
            weight_grad = linear(grad_rows.T, rows.T)
        elif for_weight:  # Laid out like the weight, so that accumulating it needs no copy.
            weight_grad = linear(rows.T, grad_rows.T).T
        return (
            linear(grad, weight.T) if for_inputs else None,
            weight_grad,
            grad_rows.sum(dim=0) if for_bias else None,
        )


class _Masked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, kept: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(kept)
        ctx.scale = scale
        # Converted first: torch has no vectorised product of mixed types.
        return kept.to(inputs.dtype).mul_(inputs).mul_(scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Masked.apply(grad, *ctx.saved_tensors, ctx.scale), None, None


def _linear_forward(layer: nn.Linear, input: Tensor) -> Tensor:
    return linear(input, layer.weight, layer.bias)


def _conv1d_forward(layer: Conv1D, x: Tensor) -> Tensor:
    return linear(x, layer.weight.T, layer.bias)


def _dropout_forward(layer: nn.Dropout, input: Tensor) -> Tensor:
    if layer.training and not layer.inplace:
        return dropout(input, layer.p)
    return nn.Dropout.forward(layer, input)


_FORWARDS: dict[type, Callable[..., Tensor]] = {
    nn.Linear: _linear_forward,
    Conv1D: _conv1d_forward,
    nn.Dropout: _dropout_forward,
}
