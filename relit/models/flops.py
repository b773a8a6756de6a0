"""The tokens and the arithmetic that training on some batches takes, from host integers alone.

Only what the result needs is counted: matrix products on real tokens, and attention within each
example, of which a causal mask leaves half. Recomputed activations and padding add nothing.
"""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch import nn

from relit.models.pixel import PatchBatch, PixelLM

# These layers of a decoder read the encoder's rows: in T5, in BART's kin, and in `TextDecoder`.
_CROSS_KEY_OR_VALUE = re.compile(r"(EncDecAttention|encoder_attn|cross_att\w+)\.[kv]\w*$")


@dataclass
class _TextParts:
    """A transformers network's parts. A width is that of all heads, summed over the layers."""

    body: nn.Module
    width: int
    head: Any
    causal: bool
    encoder: Any = None
    decoder: Any = None
    decoder_width: int = 0


class WorkCounter:
    """Adds up batches. One that has neither `lengths` nor a `PatchBatch` adds nothing.

    Attributes:
        tokens: Real tokens, of sources and targets, and attended patches.
    """

    def __init__(self, network: nn.Module) -> None:
        self._network: Any = network
        self.tokens = 0
        # The rows that passed through a part, and through its layers that have no entry here.
        self._rows: Counter[nn.Module] = Counter()
        self._cross_rows = 0
        # Query-key pairs, times the width of all heads, summed over layers.
        self._attended = 0

    def add(self, batch: Mapping[str, Any]) -> None:
        if isinstance(inputs := batch.get("inputs"), PatchBatch):
            self.tokens += int(inputs.lengths.sum()) + sum(map(len, inputs.tokens))
            if isinstance(self._network, PixelLM):
                self._add_pixel_lm(inputs)
            elif hasattr(self._network, "encoder"):
                self._add_pixel_encoder(inputs)
        elif isinstance(batch.get("lengths"), list):
            self._add_text(batch)

    def flops(self) -> int:
        """Forward and backward, or 0 for a network whose config does not give its sizes."""
        if not self._attended:
            return 0
        # Scores and their weighted sum are two products; backward takes twice the forward's.
        total, needs_input_gradient = 2 * 2 * 3 * self._attended, False
        rows_of = {"": 0}
        for name, layer in self._network.named_modules():
            inherited = rows_of[name.rpartition(".")[0]]
            rows = rows_of[name] = self._rows.get(layer, inherited)
            if _CROSS_KEY_OR_VALUE.search(name):
                rows = rows_of[name] = self._cross_rows
            weights = list(layer.parameters(recurse=False))
            trains = any(weight.requires_grad for weight in weights)
            needs_input_gradient |= trains
            passes = 1 + trains + needs_input_gradient
            total += 2 * passes * rows * self._multiplied_weights(layer, weights)
        return total

    def _multiplied_weights(self, layer: nn.Module, weights: list[nn.Parameter]) -> int:
        """How many of a layer's own weights each row is multiplied by."""
        if isinstance(layer, nn.Embedding):  # A look-up, unless it is also the output layer.
            return layer.weight.numel() if layer in self._rows else 0
        # A mixture of experts stacks its matrices, and sends each row through a few of them.
        chosen = getattr(self._network.config, "num_experts_per_tok", None) or 0
        experts = sum(chosen * w.shape[1:].numel() for w in weights if w.ndim == 3)
        # A learnt token, such as CLS, is stored as a matrix of one row.
        return experts + sum(w.numel() for w in weights if w.ndim == 2 and len(w) > 1)

    @cached_property
    def _text_parts(self) -> _TextParts | None:
        """Kept, as transformers takes longer to find them than a batch takes to count."""
        network = self._network
        config: Any = getattr(network, "config", None)
        if not hasattr(config, "num_attention_heads") or not hasattr(network, "base_model"):
            return None
        layers, width = _attention_sizes(config)
        head = network.get_output_embeddings()
        causal = head is not None and network.can_generate()
        parts = _TextParts(network.base_model, layers * width, head, causal)
        if config.is_encoder_decoder:
            parts.encoder, parts.decoder = network.get_encoder(), network.get_decoder()
            layers = _first_of(config, "num_decoder_layers", "decoder_layers") or layers
            parts.decoder_width = layers * width
        return parts

    def _add_text(self, batch: Mapping[str, Any]) -> None:
        self.tokens += int(sum(batch["lengths"]))
        if (parts := self._text_parts) is None:
            return
        lengths = np.array(batch["lengths"])
        if parts.decoder is not None and "target_lengths" in batch:
            targets, total = np.array(batch["target_lengths"]), int(sum(batch["target_lengths"]))
            self.tokens += total
            self._add_stack(parts.encoder, lengths, parts.width)
            self._add_decoder(parts.decoder, targets, lengths, parts.decoder_width)
            self._rows[parts.head] += total
        elif parts.causal:
            # The last token predicts nothing and is not read; the head sees scored tokens only.
            self._add_stack(parts.body, lengths - 1, parts.width, causal=True)
            predicted = int(lengths.sum()) - len(lengths)
            self._rows[parts.head] += batch.get("counts", {}).get("loss", predicted)
        else:
            self._add_stack(parts.body, lengths, parts.width)

    def _add_pixel_encoder(self, batch: PatchBatch) -> None:
        network, config = self._network, self._network.config
        visible = 1 + batch.lengths - batch.masked_lengths  # CLS comes first.
        self._add_stack(network.encoder, visible, config.num_hidden_layers * config.hidden_size)
        if (decoder := getattr(network, "image_decoder", None)) is not None:
            decoded = batch.masked_lengths > 0
            width = config.decoder_num_hidden_layers * config.decoder_hidden_size
            self._add_stack(decoder.stack, 1 + batch.lengths[decoded], width)
            self._rows[decoder.projection] += int(visible[decoded].sum())
            self._rows[decoder.head] += int(batch.mask.sum())
        if (decoder := getattr(network, "text_decoder", None)) is not None:
            targets = np.array([len(text) for text in batch.tokens])
            width = config.text_num_hidden_layers * config.text_hidden_size
            self._add_decoder(decoder, targets, visible, width)
            self._rows[decoder.tokens] += int(targets.sum())

    def _add_pixel_lm(self, batch: PatchBatch) -> None:
        network, config = self._network, self._network.config
        markers = 1 + (batch.lengths > 0) * (2 + config.grid[0])  # BOS, <img>, newlines and </img>.
        lengths = markers + batch.lengths + [len(text) for text in batch.tokens]
        layers, width = _attention_sizes(config.text_config)
        decoder = network.language_model
        self._add_stack(decoder.base_model, lengths, layers * width, causal=True)
        self._rows[decoder.get_output_embeddings()] += int(config.scored_tokens(batch).sum())
        for layer in (network.projection, network.pixel_head):
            self._rows[layer] += int(batch.lengths.sum())

    def _add_stack(
        self, stack: nn.Module, lengths: np.ndarray, width: int, causal: bool = False
    ) -> None:
        """`width` is that of all heads, summed over the layers."""
        rows, pairs = int(lengths.sum()), int(lengths @ lengths)
        self._rows[stack] += rows
        self._attended += width * ((pairs + rows) // 2 if causal else pairs)

    def _add_decoder(
        self, decoder: nn.Module, lengths: np.ndarray, source_lengths: np.ndarray, width: int
    ) -> None:
        self._add_stack(decoder, lengths, width, causal=True)
        self._cross_rows += int(source_lengths.sum())
        self._attended += width * int(lengths @ source_lengths)


def _attention_sizes(config: Any) -> tuple[int, int]:
    """The number of layers, and the width of all heads of one."""
    head_width = _first_of(config, "head_dim", "d_kv")
    width = head_width * config.num_attention_heads or _first_of(config, "hidden_size")
    return _first_of(config, "num_hidden_layers"), width


def _first_of(config: Any, *names: str) -> int:
    return next((size for name in names if (size := getattr(config, name, None))), 0)
