"""The encoder and the image decoder: ViT-MAE's layers, run on examples laid end to end."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from relit import RelitError
from relit.models.pixel.attention import Ragged
from relit.models.pixel.batch import PatchBatch, positions_within, take
from relit.models.pixel.config import PixelMAEConfig
from relit.models.pixel.pixels import check_patches, to_inputs
from relit.models.pixel.vit_layer import ViTLayer

# The settings that mean the same here and in ViTMAEConfig.
SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
LAYER_SETTINGS = (
    "hidden_act",
    "qkv_bias",
    "layer_norm_eps",
    "hidden_dropout_prob",
    "attention_probs_dropout_prob",
)


def position_table(config: PixelMAEConfig, width: int) -> Tensor:
    """Fixed 2-D positions, (1 + patches, width), led by CLS's. A strip is folded onto a square."""
    rows, columns = config.grid
    if rows == 1:
        columns = math.ceil(math.sqrt(columns))
    quarter = width // 4
    frequencies = 1 / 10000.0 ** (torch.arange(quarter, dtype=torch.float64) / quarter)
    patches = torch.arange(config.num_patches)
    # ViT-MAE's weights expect the column's half first.
    angles = [place[:, None] * frequencies for place in (patches % columns, patches // columns)]
    table = torch.cat([wave(half) for half in angles for wave in (torch.sin, torch.cos)], dim=1)
    return nn.functional.pad(table.float(), (0, 0, 1, 0))


class Stack(nn.Module):
    """Pre-norm layers and their final LayerNorm, with the fixed positions of their input."""

    positions: Tensor

    def __init__(self, config: PixelMAEConfig, prefix: str = "") -> None:
        super().__init__()
        width, depth, heads, inner_width = (getattr(config, prefix + name) for name in SIZES)
        if width % 4 or width % heads:
            raise RelitError(
                f"{prefix}hidden_size {width} must be a multiple of 4 and of its {heads} heads"
            )
        self.layers = nn.ModuleList(
            ViTLayer(config, width, heads, inner_width) for _ in range(depth)
        )
        self.norm = nn.LayerNorm(width, eps=config.layer_norm_eps)
        self.register_buffer("positions", torch.empty(1 + config.num_patches, width))

    def forward(self, hidden: Tensor, lengths: np.ndarray) -> Tensor:
        ragged = Ragged(lengths, lengths, hidden)
        for layer in self.layers:
            hidden = layer(hidden, ragged)
        return self.norm(hidden)


class Encoder(nn.Module):
    def __init__(self, config: PixelMAEConfig) -> None:
        super().__init__()
        config.check_geometry()
        self.config = config
        width = config.hidden_size
        self.projection = nn.Linear(config.patch_values, width)
        self.cls_token = nn.Parameter(torch.empty(1, width))
        self.embedding_norm = (
            nn.LayerNorm(width, eps=config.layer_norm_eps)
            if config.embedding_layer_norm
            else nn.Identity()
        )
        self.stack = Stack(config)

    def forward(self, batch: PatchBatch) -> tuple[Tensor, np.ndarray]:
        """Give the states of each example's CLS and visible patches, and how many each has."""
        check_patches(self.config, batch)
        visible = np.flatnonzero(~batch.mask)
        pixels = to_inputs(self.config, take(batch.patches, visible))
        embedded = self.projection(pixels.to(self.cls_token.dtype))
        lengths = 1 + batch.lengths - batch.masked_lengths
        slots, shown = slots_of(batch)
        hidden = interleave(embedded, self.cls_token, slots[shown] > 0)
        hidden = hidden + take(self.stack.positions, slots[shown])
        return self.stack(self.embedding_norm(hidden), lengths), lengths


class ImageDecoder(nn.Module):
    def __init__(self, config: PixelMAEConfig) -> None:
        super().__init__()
        width = config.decoder_hidden_size
        self.projection = nn.Linear(config.hidden_size, width)
        self.mask_token = nn.Parameter(torch.empty(1, width))
        self.stack = Stack(config, "decoder_")
        self.head = nn.Linear(width, config.patch_values)

    def forward(self, states: Tensor, batch: PatchBatch, wanted: np.ndarray) -> Tensor:
        """Predict the patches that are `wanted`, a flag for each of the batch's."""
        # A short text often has no masked patch, and then needs no decoding. One example always
        # runs, so that every parameter has a gradient.
        needed = np.bincount(batch.owners[wanted], minlength=batch.num_examples) > 0
        if not needed.any():
            needed[batch.lengths.argmin()] = True
        slots, shown = slots_of(batch)
        kept = np.repeat(needed, 1 + batch.lengths)
        states = self.projection(take(states, np.flatnonzero(kept[shown])))
        hidden = interleave(states, self.mask_token, shown[kept])
        hidden = hidden + take(self.stack.positions, slots[kept])
        hidden = self.stack(hidden, 1 + batch.lengths[needed])
        patch_rows = np.flatnonzero(slots[kept] > 0)
        return self.head(take(hidden, patch_rows[wanted[needed[batch.owners]]]))


def slots_of(batch: PatchBatch) -> tuple[np.ndarray, np.ndarray]:
    """For each CLS and patch in turn: its row of the position table, and whether it is unmasked."""
    slots = positions_within(1 + batch.lengths)
    shown = np.ones(len(slots), dtype=bool)
    shown[slots > 0] = ~batch.mask
    return slots, shown


def interleave(rows: Tensor, filler: Tensor, is_row: np.ndarray) -> Tensor:
    """Lay `rows` out in order where `is_row`, and the (1, width) `filler` elsewhere."""
    # A permutation, so the backward pass has no colliding writes, whose order a GPU does not fix.
    source = torch.cat([rows.to(filler.dtype), filler.expand(len(is_row) - len(rows), -1)])
    return take(source, np.argsort(np.argsort(~is_row, kind="stable")))
