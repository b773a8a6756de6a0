"""Attention within each example of a packed row."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from relit.models.cpu import kernels
from relit.models.cpu.attention import attend_with_dropout
from relit.models.packing import flash, flash_probe
from relit.models.packing.layout import PackedLayout


@dataclass
class PackedMask:
    """Stands in for the [tokens, tokens] mask of a packed row, which is never built.

    Attributes:
        pattern: [1, 1, longest query, longest key], true where attention is allowed. It is for
            local attention that is no sliding window, such as attention in chunks.
        window: A sliding window. Like `pattern`, it includes causality.
    """

    queries: PackedLayout
    keys: PackedLayout
    pattern: Tensor | None = None
    window: flash.SlidingWindow | None = None
    # The layers of a call share their mask, and with it what is built from it.
    _additive: dict[tuple[bool, torch.dtype], Tensor | None] = field(default_factory=dict)
    _biased: dict[tuple[Tensor, bool, bool], Tensor] = field(default_factory=dict)
    _verdicts: dict[tuple[object, ...], bool] = field(default_factory=dict)

    @cached_property
    def allowed(self) -> Tensor | None:
        """The window or the pattern, as a pattern."""
        if self.window is None:
            return self.pattern
        before, after = self.window
        return self._everything().tril(after).triu(-before)

    def additive(self, causal: bool, dtype: torch.dtype) -> Tensor | None:
        """What to add to padded scores, 0 or -inf: [batch or 1, 1, queries or 1, keys]."""
        if (causal, dtype) not in self._additive:
            allowed = self._allowed_when_padded(causal)
            if allowed is not None:
                allowed = torch.full_like(allowed, -torch.inf, dtype=dtype).masked_fill_(allowed, 0)
            self._additive[causal, dtype] = allowed
        return self._additive[causal, dtype]

    def biased(self, bias: Tensor, causal: bool) -> Tensor:
        """`additive` plus a bias of [1, heads, queries, keys]."""
        if (key := (bias, causal, torch.is_grad_enabled())) not in self._biased:
            hidden = self.additive(causal, bias.dtype)
            # The fused kernels need a last stride of one. Only the last sum is kept, as some
            # networks have a bias for each layer.
            self._biased = {key: (bias if hidden is None else bias + hidden).contiguous()}
        return self._biased[key]

    def suits_flash(
        self, query: Tensor, value: Tensor, dtype: torch.dtype, causal: bool, dropout: float
    ) -> bool:
        if (key := (query.shape, value.shape, dtype, causal, dropout)) not in self._verdicts:
            self._verdicts[key] = (
                self.pattern is None
                and dropout < 1
                # It would align unequal lengths at their ends, and torch's other kernels do not.
                and (not causal or self.queries.lengths == self.keys.lengths)
                and flash.accepts(query.device, dtype, max(query.shape[2], value.shape[2]))
                and flash_probe.kernel_works(query, value, dtype, dropout)
            )
        return self._verdicts[key]

    def for_each_example(self, causal: bool, bias: Tensor | None) -> Tensor | None:
        """What to add to one example's scores, if anything: [1, heads or 1, queries, keys]."""
        allowed = self._everything().tril() if causal else self.allowed
        if allowed is None:
            return bias
        return torch.where(allowed, 0.0 if bias is None else bias, -torch.inf)

    def _allowed_when_padded(self, causal: bool) -> Tensor | None:
        if causal:  # Padding is on the right, so no real token reaches it.
            return self._everything().tril()
        if not self.keys.has_padding:
            return self.allowed
        real = self.keys.mask[:, None, None, :]
        if self.allowed is None:
            return real
        # Padded queries keep their keys, as a row with none has no softmax.
        return self.allowed & (real | ~self.queries.mask[:, None, :, None])

    def _everything(self) -> Tensor:
        shape = (1, 1, self.queries.longest, self.keys.longest)
        return torch.ones(shape, dtype=torch.bool, device=self.queries.device)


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
    if bias is None and mask.suits_flash(query, value, dtype, causal, dropout):
        if not query.dtype == key.dtype == value.dtype == dtype:
            # Autocast does not know this operator, and rotary embeddings leave queries in float32.
            query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
        return flash.attend(
            query,
            key,
            value,
            mask.queries,
            mask.keys,
            causal=causal,
            window=mask.window,
            dropout=dropout,
            scale=scale,
        )
    # A loop wastes no arithmetic, which is what counts on a CPU. Elsewhere its kernel launches
    # would cost more than padding the attention alone.
    if _loops_cheaply(query.device):
        return _attend_in_turn(query, key, value, mask, bias, causal, dropout, scale)
    query, key, value = (x.transpose(0, 1).unsqueeze(0) for x in (query, key, value))
    return _attend_padded(query, key, value, mask, bias, causal, dropout, scale)


def packed_attention_by_head(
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
    """The same as transformers has it: [1, heads, tokens, width] -> [1, tokens, heads, width]."""
    if bias is not None and not _loops_cheaply(query.device):
        # Padding starts from this layout, and each view that is spared is also a step of backward.
        causal = causal and mask.pattern is None and mask.window is None
        return _attend_padded(query, key, value, mask, bias, causal, dropout, scale).unsqueeze(0)
    return packed_attention(
        query.squeeze(0).transpose(0, 1),
        key.squeeze(0).transpose(0, 1),
        value.squeeze(0).transpose(0, 1),
        mask,
        causal=causal,
        dropout=dropout,
        scale=scale,
        bias=bias,
    ).unsqueeze(0)


def _loops_cheaply(device: torch.device) -> bool:
    return device.type == "cpu"


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The type that a matrix product of this tensor would run in."""
    kind = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else tensor.device.type  # Quicker.
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype


def _attend_in_turn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: PackedMask,
    bias: Tensor | None,
    causal: bool,
    dropout: float,
    scale: float | None,
) -> Tensor:
    if 0 < dropout < 1 and kernels.is_plain(query) and query.dtype != torch.float64:
        added = mask.for_each_example(causal, bias)
        lengths = mask.queries.lengths, mask.keys.lengths
        dtype = compute_dtype(query)
        return attend_with_dropout(query, key, value, added, lengths, dropout, scale, dtype)
    pattern = mask.allowed
    if bias is not None:
        pattern, causal = mask.for_each_example(causal, bias), False
    # Split, not sliced: each slice's gradient would be as large as the whole row.
    examples = zip(
        query[None].split(mask.queries.lengths, dim=1),
        key[None].split(mask.keys.lengths, dim=1),
        value[None].split(mask.keys.lengths, dim=1),
        strict=True,
    )
    outputs = [
        scaled_dot_product_attention(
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


def _attend_padded(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: PackedMask,
    bias: Tensor | None,
    causal: bool,
    dropout: float,
    scale: float | None,
) -> Tensor:
    """[1, heads, tokens, width] -> [tokens, heads, width]."""
    if bias is None:
        added = None if causal else mask.additive(False, compute_dtype(query))
    else:
        added, causal = mask.biased(bias, causal), False
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        # The kernel that takes masks does not share key heads.
        key, value = (
            x[:, :, None].expand(-1, -1, repeats, -1, -1).flatten(1, 2) for x in (key, value)
        )
    if mask.queries is mask.keys and mask.keys.has_padding and key.shape == value.shape:
        # Together, in fewer launches: [tokens, 3, heads, width].
        together = torch.cat([query, key, value]).permute(2, 0, 1, 3)
        query, key, value = mask.keys.pad(together).permute(2, 0, 3, 1, 4).unbind()
    else:
        query, key, value = (
            layout.pad(x.squeeze(0).transpose(0, 1)).transpose(1, 2)
            for layout, x in ((mask.queries, query), (mask.keys, key), (mask.keys, value))
        )
    # Each is now [batch, heads, longest, width].
    output = scaled_dot_product_attention(
        query, key, value, attn_mask=added, dropout_p=dropout, is_causal=causal, scale=scale
    )
    return mask.queries.pack(output.transpose(1, 2))
