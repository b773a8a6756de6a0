"""transformers' `generate`, made to give each prompt what it would get alone.

    settings = checked_settings({"num_beams": 4})                   # once
    for ids, hit_limit in generate(model, prompts, settings): ...   # each batch

`settings` beat the model's generation config, which beats `defaults`.
"""

import difflib
import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn
from transformers import GenerationConfig, GenerationMixin, StopStringCriteria
from transformers.utils import ModelOutput

from relit.models.cpu.fixed_weights import fixed_weights
from relit.models.decoding import can_decode, decode
from relit.models.loading import max_positions
from relit.models.rotary import RotaryScaling
from relit.models.routing import without_router_loss
from relit.models.sampling import row_generators, seeded_multinomial
from relit.runtime.errors import RelitError

DEFAULT_MAX_NEW_TOKENS = 256
# transformers' own default, which it has written into many published configs.
_INHERITED_MAX_LENGTH = 20
# Arguments of `generate` that a GenerationConfig does not hold.
_CALL_ONLY = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn")
LENGTHS = (("max_length", "max_new_tokens"), ("min_length", "min_new_tokens"))
_FIXED = {"num_return_sequences": 1, "return_dict_in_generate": False}
# transformers cannot take None for these, so they are turned off by a value.
_NEUTRAL = {"num_beams": 1, "length_penalty": 1.0}
# With these, transformers would take padding for text. By the value that turns each off:
_READ_THE_SOURCE = {"encoder_no_repeat_ngram_size": 0, "encoder_repetition_penalty": 1.0}
_READ_THE_PROMPT = _READ_THE_SOURCE | {"no_repeat_ngram_size": 0}
if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27):
    _READ_THE_PROMPT |= {"repetition_penalty": 1.0}
# These work on one prompt at a time.
_UNBATCHED = ("guidance_scale", "prompt_lookup_num_tokens", "assistant_early_exit")


class Generated(NamedTuple):
    """What came of one prompt.

    Attributes:
        ids: The new tokens only: no prompt, decoder start, end token or padding.
        hit_limit: It was stopped by a length setting or by the model's last position.
    """

    ids: list[int]
    hit_limit: bool


def checked_settings(settings: Mapping[str, Any] | None) -> dict[str, Any]:
    """Refuse now what `generate` would refuse, or ignore, after hours of training."""
    settings = dict(settings or {})
    known = [name for name in vars(GenerationConfig()) if not name.startswith("_")]
    for name, value in settings.items():
        if name not in (*known, *_CALL_ONLY):
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"did you mean {close[0]}?" if close else "see transformers' GenerationConfig"
            raise RelitError(f"generation: there is no setting {name!r}; {hint}")
        if name in _FIXED and value not in (None, _FIXED[name]):
            raise RelitError(f"generation: each input gets one output, so {name} cannot be {value}")
        counts = name in ("max_new_tokens", "max_length", "num_beams")
        if counts and value is not None and not (isinstance(value, int) and value >= 1):
            raise RelitError(f"generation: {name} must be a whole number from 1, not {value!r}")
    return settings


def overridden(settings: Mapping[str, Any], by: Mapping[str, Any]) -> dict[str, Any]:
    """`settings | by`, where either way to state a length in `by` replaces both ways."""
    replaced = {name: None for pair in LENGTHS if set(pair) & set(by) for name in pair}
    return {**settings, **replaced, **by}


def generate(
    model: Any,
    prompts: Sequence[Sequence[int]],
    settings: Mapping[str, Any] | None = None,
    *,
    seeds: Sequence[int] | None = None,
    tokenizer: Any = None,
    defaults: Mapping[str, Any] | None = None,
    encoded: Sequence[ModelOutput] | None = None,
) -> list[Generated]:
    """Continue one batch of prompts, or for an encoder-decoder answer one batch of sources.

    Dropout is off meanwhile, and no global random generator is read or moved.

    Args:
        model: Has transformers' `generate`.
        prompts: Token ids, unpadded, at least one each.
        settings: Any of `generate`'s. None as a value turns off one of the model's.
        seeds: One for each prompt, which alone decides its sampling; 0, 1, ... by default.
        tokenizer: Needed for `stop_strings`, and gives the end token if the model names none.
        defaults: Used where neither `settings` nor the model has a value.
        encoded: The encoder's output for each source alone, if it is already known.
    """
    if not all(len(prompt) for prompt in prompts):
        raise RelitError("cannot generate from a prompt with no tokens")
    seeds = range(len(prompts)) if seeds is None else seeds
    merged = merged_settings(model, checked_settings(settings), defaults or {}, tokenizer)
    alone = any(merged.get(name) for name in _UNBATCHED)
    may_pad = _may_pad(model, merged)
    scaling = RotaryScaling.of(model)
    groups: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for row, prompt in enumerate(prompts):
        least, most = _new_tokens(model, merged, len(prompt))
        # Rows whose frequencies will change have to reach that point at the same step.
        rescaled = scaling.regime(len(prompt) + most) != scaling.regime(1)
        apart = row if alone else 0 if may_pad and not rescaled else len(prompt)
        groups[least, most, apart].append(row)

    results = [Generated([], True) for _ in prompts]  # Stays where a prompt leaves no room.
    with torch.no_grad(), evaluating(model), without_router_loss(model), fixed_weights():
        for (least, most, _), rows in groups.items():
            if most < 1:
                continue
            lengths = {"max_new_tokens": most, "min_new_tokens": least or None}
            call: dict[str, Any] = merged | lengths | {"max_length": None, "min_length": None}
            scaling.reset(model)
            inputs = _inputs(model, [prompts[row] for row in rows], call["pad_token_id"])
            if encoded is not None:
                inputs["encoder_outputs"] = _batched([encoded[row] for row in rows])
            new = _run(model, inputs, call, [seeds[row] for row in rows], tokenizer)
            for row, ids in zip(rows, new, strict=True):
                results[row] = _trimmed(ids, call)
    return results


def new_token_settings(model: Any, settings: Mapping[str, Any]) -> dict[str, int]:
    """The `min_new_tokens` and `max_new_tokens` in force, if any, wherever they come from."""
    merged = merged_settings(model, settings, {}, None)
    if merged.get("max_new_tokens") is None and merged.get("max_length") is None:
        merged["max_new_tokens"] = DEFAULT_MAX_NEW_TOKENS
    return {name: merged[name] for _, name in LENGTHS if merged.get(name)}


def merged_settings(
    model: Any, settings: Mapping[str, Any], defaults: Mapping[str, Any], tokenizer: Any
) -> dict[str, Any]:
    """Every setting in force."""
    if not hasattr(model, "generate"):
        raise RelitError(f"{type(model).__name__} has no `generate` to write text with")
    known = vars(GenerationConfig())
    own = {
        name: value
        for name, value in vars(model.generation_config).items()
        if name in known and value is not None and not name.startswith(("_", "transformers_"))
    }
    if own.get("max_length") == _INHERITED_MAX_LENGTH:
        del own["max_length"]
    if own.get("cache_implementation") == "hybrid":  # transformers ignores this one in a model too.
        del own["cache_implementation"]
    merged: dict[str, Any] = {"eos_token_id": getattr(tokenizer, "eos_token_id", None)}
    for layer in (defaults, own, settings):
        merged = overridden(merged, layer)
    if merged.get("pad_token_id") is None or merged["pad_token_id"] < 0:
        merged["pad_token_id"] = (_as_list(merged["eos_token_id"]) or [0])[0]
    off = {name: value for name, value in _NEUTRAL.items() if merged.get(name, value) is None}
    return merged | off | _FIXED


def _new_tokens(model: Any, settings: Mapping[str, Any], prompt_length: int) -> tuple[int, int]:
    """The least and the most for one prompt. `generate` would count from the batch's longest."""
    used = 1 if model.config.is_encoder_decoder else prompt_length
    most = settings.get("max_new_tokens")
    if most is None:
        total = settings.get("max_length")
        most = DEFAULT_MAX_NEW_TOKENS if total is None else total - used
    if (positions := max_positions(model)) is not None:
        most = min(most, positions - used)
    least = settings.get("min_new_tokens")
    if least is None:
        least = (settings.get("min_length") or 0) - used
    return max(0, min(least, most)), most


def _may_pad(model: Any, settings: Mapping[str, Any]) -> bool:
    seq2seq = model.config.is_encoder_decoder
    readers = _READ_THE_SOURCE if seq2seq else _READ_THE_PROMPT
    if any(settings.get(name) not in (None, off) for name, off in readers.items()):
        return False
    # Left padding would move the positions of a model that cannot be told them.
    return seq2seq or "position_ids" in inspect.signature(model.forward).parameters


def _inputs(model: Any, prompts: list[Sequence[int]], pad_id: int) -> dict[str, Any]:
    """Sources are padded on the right, and prompts on the left."""
    seq2seq = model.config.is_encoder_decoder
    width = max(map(len, prompts))
    ids = torch.full((len(prompts), width), pad_id, dtype=torch.long)
    mask = torch.zeros_like(ids)
    for row, prompt in enumerate(prompts):
        real = slice(len(prompt)) if seq2seq else slice(width - len(prompt), width)
        ids[row, real], mask[row, real] = torch.as_tensor(prompt), 1
    return {"input_ids": ids.to(model.device), "attention_mask": mask.to(model.device)}


def _batched(encoded: list[ModelOutput]) -> ModelOutput:
    states = [output["last_hidden_state"][0] for output in encoded]  # Each [length, width].
    return type(encoded[0])(last_hidden_state=nn.utils.rnn.pad_sequence(states, batch_first=True))


def _run(
    model: Any, inputs: dict[str, Any], settings: dict[str, Any], seeds: list[int], tokenizer: Any
) -> list[list[int]]:
    generators = row_generators(seeds, model.device) if settings.get("do_sample") else []
    try:
        if can_decode(model, settings):
            loop = partial(decode, generators)
            sequences = model.generate(
                **inputs, **_ruled(settings, tokenizer), custom_generate=loop
            )
        else:
            if settings.get("stop_strings") or settings.get("token_healing"):
                settings = settings | {"tokenizer": tokenizer}
            if isinstance(model, GenerationMixin):
                # Ranks write different texts, and must not wait for each other at each token.
                settings = settings | {"synced_gpus": False}
            with seeded_multinomial(generators) if generators else nullcontext():
                sequences = model.generate(**inputs, **settings)
    except (TypeError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise RelitError(f"generation failed; check its settings: {cause}") from error
    start = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
    return sequences[:, start:].tolist()


def _ruled(settings: dict[str, Any], tokenizer: Any) -> dict[str, Any]:
    """With `stop_strings` as a stopping rule: given a loop, `generate` forgets the tokenizer."""
    if settings.get("stop_strings") is None or tokenizer is None:
        return settings
    rule = StopStringCriteria(tokenizer, settings["stop_strings"])
    rules = [*(settings.get("stopping_criteria") or ()), rule]
    return settings | {"stop_strings": None, "stopping_criteria": rules}


def _trimmed(ids: list[int], settings: Mapping[str, Any]) -> Generated:
    ends, most = _as_list(settings["eos_token_id"]), settings["max_new_tokens"]
    end = next((at for at, token in enumerate(ids) if token in ends), None)
    kept = ids[:end]
    if settings.get("stop_strings") or settings.get("stopping_criteria"):
        while kept and kept[-1] == settings["pad_token_id"]:
            kept.pop()
    # BART and its kin are made to write the end token in the last place.
    forced = end is not None and settings.get("forced_eos_token_id") is not None
    return Generated(kept, len(kept) + forced >= most)


def _as_list(ids: int | Sequence[int] | None) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    if any(training for _, training in modes):
        model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            if module.training != training:
                module.training = training
