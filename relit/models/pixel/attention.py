"""Packed attention for transformers' ViT-MAE and Llama layers, which pass `ragged` through."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from relit.models.packing.attention import PackedMask, packed_attention
from relit.models.packing.layout import PackedLayout
from relit.models.pixel.batch import upload

RAGGED = "relit_pixel_ragged"


class Ragged:
    """Which queries see which keys: the nth run of `queries` rows sees the nth run of `keys` rows.

    Made once for all layers. Every run has at least one row. `like` gives the device.
    """

    def __init__(
        self, queries: np.ndarray, keys: np.ndarray, like: Tensor, causal: bool = False
    ) -> None:
        rows = PackedLayout(queries.tolist(), like.device)
        self.mask = PackedMask(
            rows, rows if keys is queries else PackedLayout(keys.tolist(), like.device)
        )
        self.causal = causal

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, dropout: float
    ) -> Tensor:
        """Each tensor, and the result, is (rows, heads, head size)."""
        return packed_attention(
            query, key, value, self.mask, causal=self.causal, dropout=dropout, scale=scale
        )


class QueryOnlyAttention:
    """Causal examples, followed by single rows that see an example's start but are never seen.

    Args:
        lengths: The rows of each example.
        seen: The rows that each query-only row sees.
        like: Gives the device.
    """

    def __init__(self, lengths: np.ndarray, seen: list[np.ndarray], like: Tensor) -> None:
        self.examples = Ragged(lengths, lengths, like, causal=True)
        self.query_only = Ragged(np.ones(len(seen), int), np.array([len(r) for r in seen]), like)
        self.sizes = [int(lengths.sum()), len(seen)]
        self.seen = upload(np.concatenate(seen), like)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, dropout: float
    ) -> Tensor:
        query, extra = query.split(self.sizes)
        key, value = key[: len(query)], value[: len(query)]
        main = self.examples.attend(query, key, value, scale, dropout)
        key, value = key.index_select(0, self.seen), value.index_select(0, self.seen)
        return torch.cat([main, self.query_only.attend(extra, key, value, scale, dropout)])


def _transformers_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    ragged: Ragged | QueryOnlyAttention,
    scaling: float | None = None,
    dropout: float = 0.0,
    **unused: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, rows, head size) and gives (1, rows, heads, head size)."""
    query, key, value = (rows.squeeze(0).transpose(0, 1) for rows in (query, key, value))
    return ragged.attend(query, key, value, scaling, dropout).unsqueeze(0), None


AttentionInterface.register(RAGGED, _transformers_attention)
