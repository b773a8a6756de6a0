"""Patches and text through one causal decoder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers import initialization as init

from relit import RelitError
from relit.models.hub_kernels import remove_hub_kernels
from relit.models.loading import build_network
from relit.models.packing.token_losses import ScoredTokens
from relit.models.packing.vocabulary_head import VocabularyHead
from relit.models.pixel.attention import RAGGED, QueryOnlyAttention, Ragged
from relit.models.pixel.batch import Loss, PatchBatch, check_tokens, take, upload
from relit.models.pixel.config import ADDED_TOKENS, PixelLMConfig
from relit.models.pixel.pixels import check_patches, squared_error, to_inputs, to_pixels
from relit.models.rotary import RotaryScaling
from relit.patches import to_uint8

# Their logits are a plain projection of the last state, and their layers mix positions only in
# softmax attention. Others would give wrong losses without an error.
LLAMA_TYPES = ("llama", "mistral", "qwen2", "qwen3", "smollm3", "olmo2")


@dataclass
class SequencePlan:
    """The rows that the decoder computes, and which of them predict what."""

    ids: np.ndarray
    positions: np.ndarray
    lengths: np.ndarray
    # What each white slot that predicts a newline sees. These slots come after all the examples.
    seen: list[np.ndarray]
    patch_rows: np.ndarray
    text_predictors: np.ndarray
    text_targets: np.ndarray


class PixelLM(PreTrainedModel):
    """A Llama-type decoder over BOS, <img>, each row of patches and a newline, </img>, and text.

    Trailing white patches keep their positions and are left out, except the last of a row, which
    predicts the newline. An example with no patches is BOS and text: the text-only baseline.
    """

    config: PixelLMConfig
    base_model_prefix = "language_model"
    main_input_name = "batch"
    supports_gradient_checkpointing = True
    _supports_sdpa = True

    def __init__(self, config: PixelLMConfig, language_model: Any = None) -> None:
        super().__init__(config)
        config.check_geometry()
        text = config.text_config
        if text.model_type not in LLAMA_TYPES:
            raise RelitError(
                f"a {text.model_type} model cannot read patches: "
                f"use one of the types {', '.join(LLAMA_TYPES)}"
            )
        for name, token in (("bos", text.bos_token_id), ("newline", config.newline_token_id)):
            if token not in range(text.vocab_size - ADDED_TOKENS):
                raise RelitError(f"{name}_token_id is {token}: set it to an id of the tokenizer")
        self.language_model = language_model or AutoModelForCausalLM.from_config(
            text, dtype=torch.get_default_dtype()
        )
        self._rotary_scaling = RotaryScaling.of(self.language_model)
        self.projection = nn.Linear(config.patch_values, text.hidden_size)
        self.pixel_head = nn.Linear(text.hidden_size, config.patch_values)
        self.post_init()

    @classmethod
    def from_language_model(cls, source: Any, **settings: Any) -> Self:
        """Continue from a model such as HuggingFaceTB/SmolLM2-135M, in float32 and training mode.

        Args:
            source: A hub name or folder, or a ready network, which is changed in place.
            settings: Fields of `PixelLMConfig`. Give `newline_token_id` from the tokenizer.
        """
        if isinstance(source, str | Path):
            source = build_network(AutoModelForCausalLM, str(source))
        remove_hub_kernels(source)
        known = source.config.vocab_size
        source.resize_token_embeddings(known + ADDED_TOKENS, mean_resizing=False)
        with torch.no_grad():
            # The mean row can never outscore the known tokens, so the model's text is unharmed.
            for table in (source.get_input_embeddings(), source.get_output_embeddings()):
                table.weight[known:] = table.weight[:known].mean(dim=0)
        for module in source.modules():
            module._is_hf_initialized = True
        return cls(PixelLMConfig(text_config=source.config, **settings), source).train()

    def get_input_embeddings(self) -> nn.Linear:
        return self.projection

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if module is self.projection:
            # Patches start about as large as token embeddings.
            std = self.config.text_config.initializer_range / self.config.patch_values**0.5
            init.normal_(self.projection.weight, std=std)

    def forward(self, batch: PatchBatch, label_smoothing: float = 0.0) -> dict[str, Loss]:
        """Give `pixel_loss`, summed over attended patches, and `text_loss`, over scored tokens."""
        plan = self._plan(batch)
        hidden = self._decode(batch, plan)
        predictions = self.pixel_head(take(hidden, plan.patch_rows - 1))
        scored = ScoredTokens(
            take(hidden, plan.text_predictors),
            upload(plan.text_targets, hidden),
            self.config.scored_tokens(batch).tolist(),
            VocabularyHead(self.language_model),
        )
        totals = {
            "pixel_loss": squared_error(self.config, predictions, batch.patches),
            "text_loss": scored.loss(label_smoothing),
        }
        return {name: Loss(totals[name], size) for name, size in self.config.counts(batch).items()}

    @torch.no_grad()
    def reconstruct(self, batch: PatchBatch) -> Tensor:
        """Predict each attended patch from those before it; see `PixelMAE.reconstruct`."""
        plan = self._plan(batch)
        predictions = self.pixel_head(take(self._decode(batch, plan), plan.patch_rows - 1))
        return to_uint8(to_pixels(self.config, predictions, batch.patches))

    def _decode(self, batch: PatchBatch, plan: SequencePlan) -> Tensor:
        # Set here because loading, and the outer config, reset it to transformers' default.
        self.language_model.config._attn_implementation = RAGGED
        white = batch.patches.new_full((len(plan.seen), self.config.patch_values), 255)
        pixels = to_inputs(self.config, torch.cat([batch.patches, white]))
        slots = np.append(plan.patch_rows, np.arange(plan.lengths.sum(), len(plan.ids)))
        embedded = self.language_model.get_input_embeddings()(upload(plan.ids, pixels))
        projected = self.projection(pixels.to(embedded.dtype)).to(embedded.dtype)
        embedded = embedded.index_copy(0, upload(slots, pixels), projected)
        ragged = (
            QueryOnlyAttention(plan.lengths, plan.seen, embedded)
            if plan.seen
            else Ragged(plan.lengths, plan.lengths, embedded, causal=True)
        )
        return self.language_model.base_model(
            inputs_embeds=embedded.unsqueeze(0),
            position_ids=upload(plan.positions, pixels).unsqueeze(0),
            use_cache=False,
            ragged=ragged,
        ).last_hidden_state.squeeze(0)

    def _plan(self, batch: PatchBatch) -> SequencePlan:
        config, text = self.config, self.config.text_config
        opening, closing, slot = range(text.vocab_size - ADDED_TOKENS, text.vocab_size)
        # Past these limits a window would start to slide, or one example rescale the others.
        limits = getattr(text, "sliding_window", None), self._rotary_scaling.constant_up_to
        room = min(filter(None, (text.max_position_embeddings, *limits)))
        check_patches(config, batch)
        check_tokens(batch, opening, room - (config.image_positions if batch.lengths.any() else 1))
        rows, columns = config.grid
        image = [opening, *([slot] * columns + [config.newline_token_id]) * rows, closing]

        # First the whole sequences, white slots and all.
        sequences, attended, scored = [], [], []
        for length, tokens, unscored in zip(
            batch.lengths, batch.tokens, batch.unscored, strict=True
        ):
            sequence = np.append([text.bos_token_id, *(image if length else ())], tokens)
            is_slot = sequence == slot
            is_target = sequence < opening
            is_target[0] = False
            is_target[len(sequence) - len(tokens) :][:unscored] = False
            sequences.append(sequence)
            attended.append(~is_slot | (is_slot.cumsum() <= length))
            scored.append(is_target)
        ids, kept = np.concatenate(sequences), np.concatenate(attended)
        positions = np.concatenate([np.arange(len(sequence)) for sequence in sequences])
        predictors = np.flatnonzero(np.concatenate(scored)) - 1

        query_only = predictors[~kept[predictors]]
        order = np.append(np.flatnonzero(kept), query_only)
        row_of = np.empty(len(ids), dtype=np.int64)
        row_of[order] = np.arange(len(order))
        kept_before = kept.cumsum() - kept
        return SequencePlan(
            ids=ids[order],
            positions=positions[order],
            lengths=np.array([flags.sum() for flags in attended]),
            seen=[np.arange(kept_before[i - positions[i]], kept_before[i]) for i in query_only],
            patch_rows=row_of[kept & (ids == slot)],
            text_predictors=row_of[predictors],
            text_targets=ids[predictors + 1],
        )
