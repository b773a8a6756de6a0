"""A pre-norm transformer layer that computes what ViT-MAE's does, on examples laid end to end.

The attribute names are those of the stored weights, which `vit_mae.py` maps to ViT-MAE's.
"""

from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.modeling_layers import GradientCheckpointingLayer

from relit.models.pixel.attention import Ragged
from relit.models.pixel.config import PixelMAEConfig


class SelfAttention(nn.Module):
    def __init__(self, config: PixelMAEConfig, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.dropout = heads, config.attention_probs_dropout_prob
        self.scale = (width // heads) ** -0.5
        self.q_proj = nn.Linear(width, width, bias=config.qkv_bias)
        self.k_proj = nn.Linear(width, width, bias=config.qkv_bias)
        self.v_proj = nn.Linear(width, width, bias=config.qkv_bias)
        self.o_proj = nn.Linear(width, width)

    def forward(self, hidden: Tensor, ragged: Ragged) -> Tensor:
        query, key, value = (
            projection(hidden).unflatten(-1, (self.heads, -1))  # (rows, heads, head size)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        mixed = ragged.attend(query, key, value, self.scale, self.dropout if self.training else 0.0)
        return self.o_proj(mixed.flatten(-2))


class FeedForward(nn.Module):
    def __init__(self, config: PixelMAEConfig, width: int, inner_width: int) -> None:
        super().__init__()
        self.activation_fn = ACT2FN[config.hidden_act]
        self.fc1 = nn.Linear(width, inner_width)
        self.fc2 = nn.Linear(inner_width, width)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.fc2(self.activation_fn(self.fc1(hidden)))


class ViTLayer(GradientCheckpointingLayer):
    def __init__(self, config: PixelMAEConfig, width: int, heads: int, inner_width: int) -> None:
        super().__init__()
        self.attention = SelfAttention(config, width, heads)
        self.layernorm_before = nn.LayerNorm(width, eps=config.layer_norm_eps)
        self.layernorm_after = nn.LayerNorm(width, eps=config.layer_norm_eps)
        self.mlp = FeedForward(config, width, inner_width)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, hidden: Tensor, ragged: Ragged) -> Tensor:
        """`hidden` and the result are (rows of all examples, width)."""
        hidden = self.dropout(self.attention(self.layernorm_before(hidden), ragged)) + hidden
        return self.dropout(self.mlp(self.layernorm_after(hidden))) + hidden
