"""Attention with dropout in a packed row, which torch's fused CPU kernel does not have."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from relit.models.cpu.kernels import dropout_mask

_ZERO = torch.zeros((), dtype=torch.float32, device="cpu")


def attend_with_dropout(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    added: Tensor | None,
    lengths: tuple[Sequence[int], Sequence[int]],
    share: float,
    scale: float | None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Attend within examples: [tokens, heads, width] in and out, with a result of `dtype`.

    Keys and values may have fewer heads than queries. `added` goes to every example's scores:
    [1, heads or 1, longest query, longest key]. `lengths` holds those of the queries and the keys.
    Dropout's `share` is above 0 and below 1. As in torch, the arithmetic is always in float32.
    """
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        key, value = (x.repeat_interleave(repeats, dim=1) for x in (key, value))
    scale = query.shape[2] ** -0.5 if scale is None else scale
    added = None if added is None else added.squeeze(0).float()
    # Runs in 16 bits have always had torch's draws, and a seed must keep giving the same run.
    settings = lengths, share, scale, dtype == torch.float32
    with torch.autocast("cpu", enabled=False):
        output = _Attention.apply(query.float(), key.float(), value.float(), added, *settings)
    return output.to(dtype)


class _Attention(torch.autograd.Function):
    """One node for the whole row. A dozen for each short example cost more than its arithmetic."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        added: Tensor | None,
        lengths: tuple[Sequence[int], Sequence[int]],
        share: float,
        scale: float,
        in_bulk: bool,
    ) -> Tensor:
        outputs, saved = [], []
        for q, k, v in _examples(lengths, [query], [key, value]):
            weights = _weights(q, k, added, scale)
            kept = dropout_mask(weights.shape, share, in_bulk)
            outputs.append(torch.bmm(_dropped(weights, kept, share), v))
            saved += [weights, kept]
        output = _joined(outputs, 1)
        ctx.save_for_backward(query, key, value, added, output, *saved)
        ctx.settings = lengths, share, scale
        return output

    @staticmethod
    @torch.autocast("cpu", enabled=False)  # `manual_backward` runs inside the step's autocast.
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, added, output, *saved = ctx.saved_tensors
        lengths, share, scale = ctx.settings
        # What the softmax's gradient subtracts from each row of scores: [tokens, heads, 1].
        means = (grad * output).sum(dim=2, keepdim=True)
        grad = grad.contiguous()
        added_grad = torch.zeros_like(added) if ctx.needs_input_grad[3] else None
        query_grads, key_grads, value_grads = [], [], []
        examples = _examples(lengths, [query, grad, means], [key, value])
        for (q, g, mean, k, v), weights, kept in zip(
            examples, saved[::2], saved[1::2], strict=True
        ):
            if torch.is_grad_enabled():  # A second derivative has to know where they came from.
                weights = _weights(q, k, added, scale)
            dropped = _dropped(weights, kept, share)
            scores_grad = torch.bmm(g, v.mT).mul_(dropped).addcmul_(weights, mean, value=-1)
            query_grads.append(torch.bmm(scores_grad, k))
            key_grads.append(torch.bmm(scores_grad.mT, q))
            value_grads.append(torch.bmm(dropped.mT, g))
            if added_grad is not None:
                corner = added_grad[:, : q.shape[1], : k.shape[1]]
                corner += scores_grad.sum_to_size(corner.shape)
        grads = _joined(query_grads, scale), _joined(key_grads, scale), _joined(value_grads, 1)
        return *grads, added_grad, None, None, None, None


def _examples(
    lengths: tuple[Sequence[int], Sequence[int]], by_query: list[Tensor], by_key: list[Tensor]
) -> Iterator[tuple[Tensor, ...]]:
    """Each example's [heads, length, width] views of these [tokens, heads, width] tensors."""
    views = (
        row.transpose(0, 1).split_with_sizes(sizes, dim=1)
        for rows, sizes in zip((by_query, by_key), lengths, strict=True)
        for row in rows
    )
    return zip(*views, strict=True)


def _weights(query: Tensor, key: Tensor, added: Tensor | None, scale: float) -> Tensor:
    """One example's [heads, queries, keys]."""
    if added is None:  # With a beta of 0, only the shape of the first argument counts.
        return torch.baddbmm(query[..., :1], query, key.mT, beta=0, alpha=scale).softmax(dim=2)
    corner = added[:, : query.shape[1], : key.shape[1]]
    return torch.baddbmm(corner, query, key.mT, alpha=scale).softmax(dim=2)


def _dropped(weights: Tensor, kept: Tensor, share: float) -> Tensor:
    return torch.addcmul(_ZERO, weights, kept, value=1 / (1 - share))


def _joined(examples: list[Tensor], factor: float) -> Tensor:
    row = torch.cat([example.transpose(0, 1) for example in examples])  # [tokens, heads, width]
    return row if factor == 1 else row.mul_(factor)
