"""Noticing when weights held in 16 bits are too coarse for the learning rate."""

import torch
from torch import nn

from relit.models.sharding.deferred import values_of
from relit.runtime.log import log

_WEIGHT_TYPES = {"bf16-true": torch.bfloat16, "16-true": torch.float16}
_SAMPLED_PER_TENSOR = 1024
_TOLERATED_SHARE = 0.1


def warn_of_lost_updates(module: nn.Module, precision: str, lr: float) -> None:
    """Adam moves a weight by about `lr`, and rounding undoes a move of under half its last bit."""
    if precision not in _WEIGHT_TYPES or not lr:
        return
    # The spacing of floats lies between eps / 2 and eps times their size, so this is a lower bound.
    largest_that_moves = 4 * lr / torch.finfo(_WEIGHT_TYPES[precision]).eps
    stuck = total = 0.0
    for weight in module.parameters():
        if weight.requires_grad and weight.numel() and not weight.is_meta:
            values = values_of(weight).flatten()
            sample = values[:: max(1, len(values) // _SAMPLED_PER_TENSOR)]
            stuck += len(values) * (sample.abs() > largest_that_moves).float().mean().item()
            total += len(values)
    if stuck > _TOLERATED_SHARE * total:
        log.warning(
            f"precision {precision} rounds away updates of size lr {lr:g} for at least "
            f"{stuck / total:.0%} of the weights, which then never change; "
            f"use {precision.replace('true', 'mixed')}"
        )
