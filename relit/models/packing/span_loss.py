"""Losses that ignore padding."""

import torch
from torch import Tensor

from relit.models.packing.layout import to_device


def span_loss(
    logits: Tensor, targets: Tensor, lengths: list[int], label_smoothing: float
) -> Tensor:
    """Cross-entropy over each row's real tokens, so that padding cannot move it.

    Args:
        logits: [batch, length], right-padded with anything.
        targets: [batch], the index of the right token.
        lengths: Real tokens in each row.
        label_smoothing: The share of the target spread evenly over the real tokens.

    Returns:
        [batch], in float32.
    """
    counts = to_device(torch.tensor(lengths), logits.device)
    padding = torch.arange(logits.shape[1], device=logits.device) >= counts[:, None]
    log_probs = logits.float().masked_fill(padding, -torch.inf).log_softmax(dim=1)
    loss = -log_probs.gather(1, targets[:, None]).squeeze(1)
    if not label_smoothing:
        return loss
    uniform = -log_probs.masked_fill(padding, 0).sum(dim=1) / counts
    return (1 - label_smoothing) * loss + label_smoothing * uniform
