"""Attention within each example of a packed row."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from relit.models.cpu import kernels
from relit.models.packing import flash, flash_probe
from relit.models.packing.layout import Layout


@dataclass
class PackedMask:
    """Stands in for the [tokens, tokens] mask of a packed row, which is never built.

    Attributes:
        pattern: [1, 1, longest query, longest key], true where attention is allowed. It is for
            local attention that is no sliding window, such as attention in chunks.
        window: A sliding window. Like `pattern`, it includes causality.
    """

    queries: Layout
    keys: Layout
    pattern: Tensor | None = None
    window: flash.SlidingWindow | None = None

    @cached_property
    def allowed(self) -> Tensor | None:
        """The window or the pattern, as a pattern."""
        if self.window is None:
            return self.pattern
        before, after = self.window
        shape = (1, 1, self.queries.longest, self.keys.longest)
        everything = torch.ones(shape, dtype=torch.bool, device=self.queries.device)
        return everything.tril(after).triu(-before)


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: PackedMask,
    *,
    causal: bool,
    dropout: float = 0.0,
    scale: float | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Attend within examples: [tokens, heads, width] in and out.

    Keys and values may have fewer heads than queries. `bias` is added to every example's scores:
    [1, heads, longest query, longest key].
    """
    causal = causal and mask.pattern is None and mask.window is None
    dtype = compute_dtype(query)
    if (
        bias is None
        and mask.pattern is None
        and dropout < 1
        # The kernel would align unequal lengths at their ends, and torch's other kernels do not.
        and (not causal or mask.queries.lengths == mask.keys.lengths)
        and flash.accepts(query.device, dtype, max(query.shape[2], value.shape[2]))
        and flash_probe.kernel_works(query, value, dtype, dropout)
    ):
        # Autocast does not know this operator, and rotary embeddings leave queries in float32.
        return flash.attend(
            query.to(dtype),
            key.to(dtype),
            value.to(dtype),
            mask.queries,
            mask.keys,
            causal=causal,
            window=mask.window,
            dropout=dropout,
            scale=scale,
        )

    pattern = mask.allowed
    if bias is not None:
        if causal:
            pattern, causal = torch.ones_like(bias[:, :1], dtype=torch.bool).tril(), False
        pattern = bias if pattern is None else bias.masked_fill(~pattern, -torch.inf)
    # A loop wastes no arithmetic, which is what counts on a CPU. Elsewhere its kernel launches
    # would cost more than padding the attention alone.
    attend = _attend_in_turn if _loops_cheaply(query.device) else _attend_padded
    return attend(query, key, value, mask, pattern, causal, dropout, scale)


def _loops_cheaply(device: torch.device) -> bool:
    return device.type == "cpu"


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The type that a matrix product of this tensor would run in."""
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype


def _attend_in_turn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: PackedMask,
    pattern: Tensor | None,
    causal: bool,
    dropout: float,
    scale: float | None,
) -> Tensor:
    # Split, not sliced: each slice's gradient would be as large as the whole row.
    examples = zip(
        query[None].split(mask.queries.lengths, dim=1),
        key[None].split(mask.keys.lengths, dim=1),
        value[None].split(mask.keys.lengths, dim=1),
        strict=True,
    )
    attend: Callable[..., Tensor] = scaled_dot_product_attention
    if dropout and kernels.is_plain(query) and compute_dtype(query) == torch.float32:
        attend = _attend_with_dropout
    outputs = [
        attend(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            attn_mask=None if pattern is None else pattern[..., : q.shape[1], : k.shape[1]],
            dropout_p=dropout,
            is_causal=causal,
            scale=scale,
            enable_gqa=query.shape[1] != key.shape[1],
        ).transpose(1, 2)
        for q, k, v in examples
    ]
    return torch.cat(outputs, dim=1).squeeze(0)


def _attend_with_dropout(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    """`scaled_dot_product_attention`, whose fused CPU kernel has no dropout, on faster dropout."""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = (query if scale == 1 else query * scale) @ key.mT  # [1, heads, queries, keys]
    if is_causal:
        attn_mask = scores.new_full(scores.shape[-2:], -torch.inf).triu_(1)
    elif attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf)
    if attn_mask is not None:
        scores = scores + attn_mask
    return kernels.dropout(scores.softmax(dim=-1), dropout_p) @ value


def _attend_padded(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: PackedMask,
    pattern: Tensor | None,
    causal: bool,
    dropout: float,
    scale: float | None,
) -> Tensor:
    # Padding is on the right, so causal attention never reaches it from a real token.
    if mask.keys.has_padding and not causal:
        real = mask.keys.mask[:, None, None, :]
        if pattern is None:
            pattern = real
        else:
            # Padded queries keep their keys, as a row with none has no softmax.
            real = real | ~mask.queries.mask[:, None, :, None]
            is_bool = pattern.dtype == torch.bool
            pattern = pattern & real if is_bool else torch.where(real, pattern, -torch.inf)
    if pattern is not None:
        pattern = pattern.contiguous()  # the fused kernels need a last stride of one
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        # The kernel that takes masks does not share key heads.
        key, value = (x[:, :, None].expand(-1, -1, repeats, -1).flatten(1, 2) for x in (key, value))
    output = scaled_dot_product_attention(
        mask.queries.pad(query).transpose(1, 2),
        mask.keys.pad(key).transpose(1, 2),
        mask.keys.pad(value).transpose(1, 2),
        attn_mask=pattern,
        dropout_p=dropout,
        is_causal=causal,
        scale=scale,
    )
    return mask.queries.pack(output.transpose(1, 2))
