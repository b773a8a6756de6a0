"""RMS normalisation in half the passes over memory. torch has no fused CPU kernel for it."""

from typing import Any

import torch
from torch import Tensor


class RmsNorm(torch.autograd.Function):
    """Keeps only its input for backward, where transformers' layers keep the normalised one too."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.epsilon = epsilon
        return (inputs * _factors(inputs, epsilon)).mul_(weight)

    @staticmethod
    @torch.autocast("cpu", enabled=False)
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        inputs, weight = ctx.saved_tensors
        rows, grad = (x.reshape(-1, len(weight)) for x in (inputs, grad))  # [tokens, width]
        factors, products = _factors(rows, ctx.epsilon), grad * rows
        weight_grad = factors[:, 0] @ products if ctx.needs_input_grad[1] else None
        # The part of the gradient that lies along a row only changes its length, so it goes.
        along = (products @ weight)[:, None] * factors.square() / len(weight)
        rows_grad = (grad * weight).addcmul_(rows, along, value=-1).mul_(factors)
        return rows_grad.view(inputs.shape), weight_grad, None


def _factors(inputs: Tensor, epsilon: float) -> Tensor:
    """One over the root mean square of each row: [..., 1]."""
    lengths = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True)
    return (lengths.square() / inputs.shape[-1] + epsilon).rsqrt()
