"""Greedy search and sampling in which a finished row leaves the batch.

transformers' `generate` still prepares the inputs, the cache, the logits processors and the
stopping rules. `decode` replaces only its loop, as its `custom_generate`.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, cast

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, cache_utils, generation
from transformers.utils import ModelOutput

from relit.models.packing.layout import to_device
from relit.models.sampling import draw

# With any of these, transformers does more than its plain loop. A static cache is compiled.
_NEED_THE_STOCK_LOOP = ("token_healing", "penalty_alpha", "cache_implementation")
# These know nothing of a row but what they are passed. Any other may count on each row's place.
_ROW_FREE_PROCESSORS = (
    generation.EpsilonLogitsWarper,
    generation.EtaLogitsWarper,
    generation.ForcedBOSTokenLogitsProcessor,
    generation.ForcedEOSTokenLogitsProcessor,
    generation.MinLengthLogitsProcessor,
    generation.MinNewTokensLengthLogitsProcessor,
    generation.MinPLogitsWarper,
    generation.NoBadWordsLogitsProcessor,
    generation.NoRepeatNGramLogitsProcessor,
    generation.SuppressTokensLogitsProcessor,
    generation.TemperatureLogitsWarper,
    generation.TopKLogitsWarper,
    generation.TopPLogitsWarper,
    generation.TypicalLogitsWarper,
)
_PLAIN_CACHE_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


def can_decode(model: Any, settings: Mapping[str, Any]) -> bool:
    """Whether transformers would run its own greedy or sampling loop, which `decode` equals."""
    for name in ("generate", "_sample"):
        method = getattr(getattr(model, name, None), "__func__", None)
        if method is None or method is not getattr(GenerationMixin, name, None):
            return False
    if any(settings.get(name) not in (None, False, "dynamic") for name in _NEED_THE_STOCK_LOOP):
        return False
    config = copy.copy(model.generation_config)
    vars(config).update(settings)
    return config.get_generation_mode() in ("greedy_search", "sample")


def decode(
    generators: Sequence[torch.Generator],
    model: Any,
    input_ids: Tensor,
    logits_processor: Sequence[Callable],
    stopping_criteria: Callable,
    generation_config: GenerationConfig,
    **inputs: Any,
) -> Tensor:
    """Extend the [batch, length] ids until each row has stopped. Padding follows its end.

    The host waits for the device once a token, as in transformers' loop. Sampling needs a generator
    for each row.
    """
    sequences, device = input_ids, input_ids.device
    padding = input_ids.new_full((len(input_ids),), generation_config.pad_token_id)
    finished = torch.zeros_like(padding, dtype=torch.bool)
    # The rows that the model still computes, on the host and on the device. None stands for all.
    rows, index = list(range(len(input_ids))), None
    outputs = model._prefill(input_ids, generation_config, inputs)
    # Older versions of transformers switch here to experts that suit single tokens.
    with getattr(model, "_optimize_model_for_decode", nullcontext)():
        while True:
            inputs = model._update_model_kwargs_for_generation(
                outputs, inputs, is_encoder_decoder=model.config.is_encoder_decoder
            )
            scores = outputs.logits[:, -1].to(device, torch.float32, copy=True)  # [rows, words]
            del outputs  # The first call's logits may be large.
            for processor in logits_processor:
                if index is None or type(processor) in _ROW_FREE_PROCESSORS:
                    scores = processor(input_ids, scores)
                else:
                    whole = scores.new_zeros(len(sequences), scores.shape[1])
                    whole = processor(sequences, whole.index_copy_(0, index, scores))
                    scores = whole.index_select(0, index)
            if generation_config.do_sample:
                tokens = draw([generators[row] for row in rows], scores.softmax(dim=1), 1)[:, 0]
            else:
                tokens = scores.argmax(dim=1)
            if index is not None:
                tokens = padding.index_copy(0, index, tokens)
            sequences = torch.cat([sequences, padding.where(finished, tokens)[:, None]], dim=1)
            finished = finished | stopping_criteria(sequences, None)

            is_finished = finished.tolist()
            kept = [at for at, row in enumerate(rows) if not is_finished[row]]
            if not kept:
                return sequences
            if len(kept) < len(rows) and _can_drop_rows(model, inputs, len(rows)):
                rows = [rows[at] for at in kept]
                places, index = to_device(torch.tensor([kept, rows]), device)
                inputs = {name: _selected(value, places) for name, value in inputs.items()}
            input_ids = sequences if index is None else sequences.index_select(0, index)
            unread = 1 if inputs["use_cache"] else None
            step = model.prepare_inputs_for_generation(
                input_ids, next_sequence_length=unread, **inputs
            )
            outputs = model(**step, return_dict=True)


def _can_drop_rows(model: Any, inputs: Mapping[str, Any], rows: int) -> bool:
    """Whether all that the model remembers is in forms whose rows can be told apart."""

    def is_known(value: Any) -> bool:
        if isinstance(value, Tensor):  # Masks and positions, unless these have several axes.
            return value.dim() == 2 and len(value) == rows
        if isinstance(value, ModelOutput):
            return all(isinstance(part, Tensor) and len(part) == rows for part in value.values())
        if type(value) is cache_utils.EncoderDecoderCache:
            return is_known(value.self_attention_cache) and is_known(value.cross_attention_cache)
        if type(value) is cache_utils.DynamicCache:
            return all(type(layer) in _PLAIN_CACHE_LAYERS for layer in value.layers)
        return value is None or isinstance(value, int)

    # A recurrent model may keep its state in its layers.
    return not getattr(model, "_is_stateful", False) and all(map(is_known, inputs.values()))


def _selected(value: Any, places: Tensor) -> Any:
    if isinstance(value, Tensor):
        return value.index_select(0, places)
    if isinstance(value, ModelOutput):
        return type(value)(**{name: _selected(part, places) for name, part in value.items()})
    if isinstance(value, cache_utils.Cache):
        value.reorder_cache(cast("torch.LongTensor", places))
    return value
