"""Stand-ins for torch operations that are slow on a CPU. Other devices get torch's own."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from relit.models.cpu import sparse
from relit.models.cpu.fixed_weights import reordered
from relit.models.cpu.rms_norm import RmsNorm

# Below these sizes the Python around a stand-in costs more than it saves.
_MIN_MULTIPLICATIONS = 2**22
_MIN_DROPOUT_ELEMENTS = 2**12
_MIN_NORM_ELEMENTS = 2**16
# transformers' layers that compute just what `RmsNorm` does, by name, which spares their imports.
_RMS_NORMS = frozenset(
    {"T5LayerNorm", "MT5LayerNorm", "UMT5LayerNorm"}
    | {"LlamaRMSNorm", "MistralRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm"}
)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, through oneDNN where that is faster than MKL."""
    if _suits_onednn(inputs, weight):
        return _OneDnnLinear.apply(inputs, weight, bias)
    return nn.functional.linear(inputs, weight, bias)


def add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """total += left.T @ right, for a float32 total. None starts one, which may be transposed."""
    if _suits_onednn(right.T, left.T):
        # oneDNN copies a transposed first factor, so the narrow one goes first.
        product = linear(right.T, left.T).T
    elif total is not None and left.dtype == total.dtype:
        return total.addmm_(left.T, right)
    else:
        product = nn.functional.linear(left.T, right.T)
    return product.float() if total is None else total.add_(product)


def contiguous(tensor: Tensor) -> Tensor:
    """`tensor.contiguous()`, which is slow for a transposed matrix."""
    if tensor.is_contiguous():
        return tensor
    if tensor.dim() == 2 and tensor.T.is_contiguous() and is_plain(tensor):
        # Shuffling the channels of one pixel is a transposition, and that one is vectorised.
        pixel = tensor.T.view(1, 1, 1, -1).permute(0, 3, 1, 2)
        return nn.functional.channel_shuffle(pixel, tensor.shape[1]).view(tensor.shape)
    return tensor.contiguous()


def dropout(inputs: Tensor, share: float) -> Tensor:
    """Training-mode dropout, with a mask that is quicker to draw and is kept in a byte."""
    if is_plain(inputs) and 0 < share < 1 and inputs.numel() >= _MIN_DROPOUT_ELEMENTS:
        return _Masked.apply(inputs, dropout_mask(inputs.shape, share), 1 / (1 - share))
    return nn.functional.dropout(inputs, share)


def dropout_mask(shape: torch.Size, share: float, in_bulk: bool = True) -> Tensor:
    """Bytes that are 1 where dropout keeps an element. Unless `in_bulk`, the draws are torch's."""
    if (count := shape.numel()) < _MIN_DROPOUT_ELEMENTS or not in_bulk:
        return torch.empty(shape, dtype=torch.uint8, device="cpu").bernoulli_(1 - share)
    # Seeded from torch's generator, which is the one that resuming and checkpointing restore.
    source = np.random.SFC64(int(torch.randint(2**62, ())))
    draws = source.random_raw((count + 1) // 2).view(np.uint32)[:count]
    return torch.from_numpy((draws >= int(share * 2**32)).view(np.uint8).reshape(shape))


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
        if (forward := _stand_in(type(layer))) and "forward" not in vars(layer):
            layer.forward = partial(forward, layer)


def uninstall(model: nn.Module) -> None:
    for layer in model.modules():
        forward = _stand_in(type(layer))
        if forward and getattr(vars(layer).get("forward"), "func", None) is forward:
            del layer.forward


def _stand_in(kind: type) -> Callable[..., Tensor] | None:
    if kind.__name__ in _RMS_NORMS and kind.__module__.startswith("transformers.models."):
        return _rms_norm_forward
    return _FORWARDS.get(kind)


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
    return _onednn_can(inputs, weight) and inputs.numel() * len(weight) >= _MIN_MULTIPLICATIONS


def _onednn_can(inputs: Tensor, weight: Tensor) -> bool:
    return (
        is_plain(inputs)
        and is_plain(weight)
        and inputs.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and bool(torch.backends.mkldnn.enabled)
        and _mkl_is_slow()
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")  # A private name, which may go.
    )


def _product(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """rows @ weight.T + bias. For a weight's gradient, both factors have a column per token."""
    if (places := sparse.nonzero_places(rows, len(weight))) is not None:
        output = sparse.product(rows, places, contiguous(weight.T))
    elif (places := sparse.nonzero_places(weight, len(rows))) is not None:
        output = contiguous(sparse.product(weight, places, contiguous(rows.T)).T)
    else:
        # Other strides would send oneDNN to its unoptimised reference code.
        dense = weight if weight.T.is_contiguous() else weight.contiguous()
        bias = None if bias is None else bias.contiguous()
        return torch.ops.mkldnn._linear_pointwise(contiguous(rows), dense, bias, "none", [], "")
    return output if bias is None else output.add_(bias)


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        output = _product(inputs.reshape(-1, inputs.shape[-1]), weight, bias)
        output = output.view(*inputs.shape[:-1], len(weight))
        return output.detach()  # It is a view, which autograd would not let change in place.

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
        output = kept.to(inputs.dtype)
        return torch.addcmul(output.new_zeros(()), output, inputs, value=scale, out=output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Masked.apply(grad, *ctx.saved_tensors, ctx.scale), None, None


def _project(layer: nn.Module, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if (
        not torch.is_grad_enabled()
        and _onednn_can(inputs, weight)
        and inputs.numel()
        and (copy := reordered(layer, weight)) is not None
    ):
        bias = None if bias is None else bias.contiguous()
        return torch.ops.mkldnn._linear_pointwise.default(inputs, copy, bias, "none", [], "")
    return linear(inputs, weight, bias)


def _linear_forward(layer: nn.Linear, input: Tensor) -> Tensor:
    return _project(layer, input, layer.weight, layer.bias)


def _conv1d_forward(layer: Conv1D, x: Tensor) -> Tensor:
    return _project(layer, x, layer.weight.T, layer.bias)


def _dropout_forward(layer: nn.Dropout, input: Tensor) -> Tensor:
    if layer.training and not layer.inplace:
        return dropout(input, layer.p)
    return nn.Dropout.forward(layer, input)


def _rms_norm_forward(layer: Any, hidden_states: Tensor) -> Tensor:
    if (
        is_plain(hidden_states)
        and is_plain(layer.weight)
        and hidden_states.numel() >= _MIN_NORM_ELEMENTS
        and hidden_states.dtype == layer.weight.dtype == torch.float32
    ):
        return RmsNorm.apply(hidden_states, layer.weight, layer.variance_epsilon)
    return type(layer).forward(layer, hidden_states)


_FORWARDS: dict[type, Callable[..., Tensor]] = {
    nn.Linear: _linear_forward,
    Conv1D: _conv1d_forward,
    nn.Dropout: _dropout_forward,
}
