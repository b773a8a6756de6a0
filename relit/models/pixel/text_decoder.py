"""The causal decoder that reads the encoder's states and writes text."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.modeling_layers import GradientCheckpointingLayer

from relit import RelitError
from relit.models.packing.layout import PackedLayout
from relit.models.packing.vocabulary_head import VocabularyHead
from relit.models.pixel.attention import Ragged
from relit.models.pixel.batch import PatchBatch, check_tokens, positions_within, take, upload
from relit.models.pixel.config import PixelMAEConfig


class QueryProjection(nn.Linear):
    """A class of its own because it is initialised differently."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width, width, bias=False)
        # The scale that the scores lack goes in here, or the softmax would start saturated.
        self.initial_std = (width * (width // heads)) ** -0.5


class UnscaledAttention(nn.Module):
    """Attention with no biases, whose scores are not divided by the root of the head size."""

    def __init__(self, config: PixelMAEConfig, source_width: int) -> None:
        super().__init__()
        width, self.heads = config.text_hidden_size, config.text_num_attention_heads
        self.dropout = config.attention_probs_dropout_prob
        self.query = QueryProjection(width, self.heads)
        self.key = nn.Linear(source_width, width, bias=False)
        self.value = nn.Linear(source_width, width, bias=False)
        self.output = nn.Linear(width, width, bias=False)

    def keys_and_values(self, source: Tensor) -> tuple[Tensor, Tensor]:
        return self._by_head(self.key(source)), self._by_head(self.value(source))

    def forward(self, hidden: Tensor, source: Tensor, ragged: Ragged) -> Tensor:
        mixed = ragged.attend(
            self._by_head(self.query(hidden)),
            *self.keys_and_values(source),
            scale=1.0,
            dropout=self.dropout if self.training else 0.0,
        )
        return self.output(mixed.flatten(-2))

    def step(self, hidden: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        """One row per example, over keys and values of (examples, length, heads, head size)."""
        query = self._by_head(self.query(hidden)).unsqueeze(2)
        mixed = F.scaled_dot_product_attention(
            query, keys.transpose(1, 2), values.transpose(1, 2), mask, scale=1.0
        )
        return self.output(mixed.flatten(1))

    def _by_head(self, rows: Tensor) -> Tensor:
        return rows.unflatten(-1, (self.heads, -1))


@dataclass
class LayerCache:
    """Keys and values, each (examples, length, heads, head size)."""

    image_keys: Tensor
    image_values: Tensor
    text_keys: Tensor
    text_values: Tensor


class TextLayer(GradientCheckpointingLayer):
    def __init__(self, config: PixelMAEConfig) -> None:
        super().__init__()
        width, inner = config.text_hidden_size, config.text_intermediate_size
        self.self_norm = nn.LayerNorm(width, eps=config.layer_norm_eps)
        self.self_attention = UnscaledAttention(config, width)
        self.cross_norm = nn.LayerNorm(width, eps=config.layer_norm_eps)
        self.cross_attention = UnscaledAttention(config, config.hidden_size)
        self.mlp_norm = nn.LayerNorm(width, eps=config.layer_norm_eps)
        self.gate = nn.Linear(width, inner, bias=False)
        self.up = nn.Linear(width, inner, bias=False)
        self.down = nn.Linear(inner, width, bias=False)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, hidden: Tensor, states: Tensor, causal: Ragged, cross: Ragged) -> Tensor:
        normed = self.self_norm(hidden)
        hidden = hidden + self.dropout(self.self_attention(normed, normed, causal))
        hidden = hidden + self.dropout(self.cross_attention(self.cross_norm(hidden), states, cross))
        return hidden + self.dropout(self._feed_forward(hidden))

    def step(self, hidden: Tensor, position: int, cache: LayerCache, image_mask: Tensor) -> Tensor:
        normed = self.self_norm(hidden)
        keys, values = cache.text_keys[:, : position + 1], cache.text_values[:, : position + 1]
        keys[:, -1], values[:, -1] = self.self_attention.keys_and_values(normed)
        hidden = hidden + self.self_attention.step(normed, keys, values, None)
        hidden = hidden + self.cross_attention.step(
            self.cross_norm(hidden), cache.image_keys, cache.image_values, image_mask
        )
        return hidden + self._feed_forward(hidden)

    def _feed_forward(self, hidden: Tensor) -> Tensor:
        normed = self.mlp_norm(hidden)
        return self.down(F.gelu(self.gate(normed)) * self.up(normed))


class TiedHead(VocabularyHead):
    """The output layer of a `TextDecoder`: its token embeddings."""

    @property
    def size(self) -> int:
        return self.model.tokens.num_embeddings

    def __call__(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, *self.as_linear()).float()

    def as_linear(self) -> tuple[Tensor, None]:
        return self.model.tokens.weight, None


class TextDecoder(nn.Module):
    def __init__(self, config: PixelMAEConfig) -> None:
        super().__init__()
        self.config = config
        width, heads = config.text_hidden_size, config.text_num_attention_heads
        if width % heads:
            raise RelitError(f"text_hidden_size {width} must be a multiple of its {heads} heads")
        if config.bos_token_id not in range(config.vocab_size):
            raise RelitError(
                f"bos_token_id is {config.bos_token_id}: the text decoder needs one of its "
                f"{config.vocab_size} tokens to start from"
            )
        self.tokens = nn.Embedding(config.vocab_size, width)
        self.positions = nn.Embedding(config.text_max_positions, width)
        self.embedding_norm = nn.LayerNorm(width, eps=config.layer_norm_eps)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        self.layers = nn.ModuleList(TextLayer(config) for _ in range(config.text_num_hidden_layers))
        self.norm = nn.LayerNorm(width, eps=config.layer_norm_eps)

    def forward(self, states: Tensor, state_lengths: np.ndarray, batch: PatchBatch) -> Tensor:
        """Give the state that predicts each of the batch's tokens."""
        check_tokens(batch, self.config.vocab_size, self.config.text_max_positions)
        # An empty text still runs its BOS, so that every parameter has a gradient.
        shifted = [np.append(self.config.bos_token_id, text[:-1]) for text in batch.tokens]
        lengths = np.array([len(text) for text in shifted])
        ids, positions = np.concatenate(shifted), positions_within(lengths)
        hidden = self.tokens(upload(ids, states)) + self.positions(upload(positions, states))
        hidden = self.dropout(self.embedding_norm(hidden))
        causal = Ragged(lengths, lengths, hidden, causal=True)
        cross = Ragged(lengths, state_lengths, hidden)
        for layer in self.layers:
            hidden = layer(hidden, states, causal, cross)
        scored = np.repeat([len(text) > 0 for text in batch.tokens], lengths)
        return self.norm(take(hidden, np.flatnonzero(scored)))

    def generate(self, states: Tensor, lengths: np.ndarray, limit: int) -> list[list[int]]:
        if limit > self.config.text_max_positions:
            raise RelitError(
                f"max_new_tokens is {limit}, but the text decoder has only "
                f"{self.config.text_max_positions} positions: lower it"
            )
        layers = [layer for layer in self.layers if isinstance(layer, TextLayer)]
        image = PackedLayout(lengths.tolist(), states.device)
        image_mask = image.mask[:, None, None]
        caches = []
        for layer in layers:
            keys, values = layer.cross_attention.keys_and_values(states)
            text = keys.new_empty(2, len(lengths), limit, *keys.shape[1:])
            caches.append(LayerCache(image.pad(keys), image.pad(values), text[0], text[1]))

        outputs: list[list[int]] = [[] for _ in lengths]
        running = outputs
        ids = upload(np.full(len(lengths), self.config.bos_token_id), states)
        for position in range(limit):
            hidden = self.embedding_norm(self.tokens(ids) + self.positions.weight[position])
            for layer, cache in zip(layers, caches, strict=True):
                hidden = layer.step(hidden, position, cache, image_mask)
            ids = TiedHead(self)(self.norm(hidden)).argmax(dim=-1)
            for output, token in zip(running, ids.tolist(), strict=True):
                output.append(token)
            going = np.flatnonzero([output[-1] != self.config.eos_token_id for output in running])
            if not len(going):
                break
            if len(going) < len(running):
                running = [running[row] for row in going]
                ids, image_mask = take(ids, going), take(image_mask, going)
                caches = [LayerCache(*(take(t, going) for t in vars(c).values())) for c in caches]
        return outputs
