"""Putting peft's LoRA layers into a network, and merging them out again.

They are injected in place, so the network keeps its class. What trains in full, such as a new head,
is not wrapped as peft would wrap it, and the data can still replace or resize it.
"""

import copy
import dataclasses
import functools
import re
import sys
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from relit.models.sharding.deferred import Deferred, computed, values_of
from relit.models.sharding.stand_in import with_weights
from relit.run import versions
from relit.runtime.errors import RelitError

# They say where a config has been, and nothing about what it computes.
_INCIDENTAL = (
    "peft_version",
    "base_model_name_or_path",
    "revision",
    "inference_mode",
    "auto_mapping",
)
# The other starts change the base, which would then be neither on disk nor in the checkpoint.
_PLAIN_STARTS = (True, False, "gaussian", "orthogonal")
# These change the network's structure, so that the merged model would not fit its config.
_UNMERGEABLE = ("trainable_token_indices", "layer_replication")
_OWN_PEFT_MODEL = "make the PeftModel yourself, and give it as `pretrained`"


def import_peft() -> Any:
    try:
        import peft
    except ImportError:
        raise RelitError('lora needs peft: install relit with the extra, as in ".[lora]"') from None
    return peft


def lora_config(settings: Mapping[str, Any]) -> Any:
    kind = import_peft().LoraConfig
    known = [field.name for field in dataclasses.fields(kind) if field.init]
    if unknown := [name for name in settings if name not in known]:
        raise RelitError(
            f"lora has no setting {unknown[0]!r}; it takes those of peft's LoraConfig, such as r, "
            "lora_alpha, lora_dropout and target_modules"
        )
    if settings.get("init_lora_weights", True) not in _PLAIN_STARTS:
        raise RelitError(
            f"lora's init_lora_weights {settings['init_lora_weights']!r} changes the base or needs "
            f"data; {_OWN_PEFT_MODEL}"
        )
    if given := [name for name in _UNMERGEABLE if settings.get(name)]:
        raise RelitError(f"lora's {given[0]} cannot be merged into the base; {_OWN_PEFT_MODEL}")
    try:
        return kind(**copy.deepcopy(dict(settings)) | {"inference_mode": False})
    except (TypeError, ValueError) as error:
        raise RelitError(f"lora: {error}") from error


def add_adapters(network: Any, settings: Mapping[str, Any], new: Collection[nn.Parameter]) -> None:
    """Freeze all but the adapters, a classifier's head, `modules_to_save` and the `new` weights."""
    if adapter_layers(network):
        raise RelitError("the network has adapters already, so leave out `lora`")
    if not isinstance(network, PreTrainedModel):
        raise RelitError(f"lora needs a transformers network, not a {type(network).__name__}")
    config = lora_config(settings)
    trained = {*new, *_head(network), *_named_weights(network, config.modules_to_save or ())}
    whole = [name for name, part in network.named_modules() if trained & _own_weights(part)]
    excluded = config.exclude_modules or ()
    patterns = [excluded] if isinstance(excluded, str) else [_ending(one) for one in excluded]
    config.exclude_modules = "|".join([*patterns, *map(re.escape, whole)]) or None
    config.modules_to_save = config.task_type = None
    # GPT-2 stores its weights transposed. peft corrects this setting, but with a warning.
    config.fan_in_fan_out |= any(type(part).__name__ == "Conv1D" for part in network.modules())
    try:
        import_peft().inject_adapter_in_model(config, network)
    except (TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        if "ParamWrapper" in cause:  # peft adapts a mixture's experts and router with this class.
            cause = f"{cause.rstrip('.')}; set that back, or leave experts out of target_modules"
        raise RelitError(f"lora does not fit {type(network).__name__}: {cause}") from error
    for weight in trained:
        weight.requires_grad_(True)
    _refuse_tied_targets(network)
    _try_merging(network)


def adapter_layers(network: nn.Module) -> dict[str, Any]:
    # Whoever made such a layer has imported peft.
    kind = getattr(sys.modules.get("peft.tuners.tuners_utils"), "BaseTunerLayer", ())
    return {name: layer for name, layer in network.named_modules() if isinstance(layer, kind)}


def adapter_settings(network: Any) -> dict[str, Any]:
    """What the network's adapters were made with, however they were added, less peft's defaults."""
    described = {}
    for name, config in getattr(network, "peft_config", {}).items():
        defaults = {field.name: field.default for field in dataclasses.fields(config)}
        described[name] = {
            key: versions.plain(sorted(value) if isinstance(value, set) else value)
            for key, value in config.to_dict().items()
            if key not in _INCIDENTAL and value not in (defaults.get(key), None, {})
        }
    return described


def needs_merging(network: Any) -> bool:
    """A PeftModel, and a network given adapters by transformers, save the adapters themselves."""
    saves_its_own = getattr(network, "_hf_peft_config_loaded", False)
    is_plain = isinstance(network, PreTrainedModel) and not saves_its_own
    return is_plain and bool(adapter_layers(network))


def merged(network: Any) -> Any:
    """A copy on the CPU, in float32, with each adapter added into its layer.

    Where the weights are deferred, so are the copy's, and each layer is merged as it is read.
    """
    _refuse_tied_targets(network)
    result = with_weights(network, lambda weight: weight.detach().cpu().float())
    result.config = copy.deepcopy(network.config)  # Saving writes to it.
    merge = functools.lru_cache(maxsize=1)(_merged_layer)
    for name, layer in adapter_layers(result).items():
        if name.endswith("base_layer"):  # The outermost of nested adapters stands for all.
            continue
        if any(isinstance(weight, Deferred) for weight in layer.parameters()):
            result.set_submodule(name, _merged_when_read(layer, merge))
        else:
            result.set_submodule(name, merge(layer))
    if unmerged := [n for n, m in result.named_modules() if type(m).__module__.startswith("peft.")]:
        raise RelitError(
            f"cannot merge {unmerged[0]} into the export: use get_peft_model in place of "
            "inject_adapter_in_model or, for modules_to_save, the `lora` option"
        )
    vars(result).pop("peft_config", None)
    return result


def _merged_layer(layer: Any) -> nn.Module:
    inner = layer = with_weights(layer, lambda weight: values_of(weight).clone())
    while inner is not layer.get_base_layer():
        inner.merge(safe_merge=True)
        inner = inner.base_layer
    return inner


def _merged_when_read(layer: Any, merge: Callable[[Any], nn.Module]) -> nn.Module:
    base = layer.get_base_layer()
    names = {weight: name for name, weight in base.named_parameters()}

    def deferred(weight: Tensor) -> Tensor:
        name = names[weight]
        return computed(weight, lambda rows: values_of(merge(layer).get_parameter(name), rows))

    return with_weights(base, deferred)


def _try_merging(network: nn.Module) -> None:
    """One layer of each kind shows now what the export would find only after training."""
    kinds = {
        (type(layer), getattr(layer.get_base_layer(), "bias", None) is None): layer
        for layer in adapter_layers(network).values()
    }
    for layer in kinds.values():
        try:
            copy.deepcopy(layer).merge(safe_merge=True)
        except (RuntimeError, ValueError) as error:
            cause = str(error).rstrip(".")
            raise RelitError(f"lora cannot be merged: {cause}; {_OWN_PEFT_MODEL}") from error


def _refuse_tied_targets(network: nn.Module) -> None:
    uses: Counter[Any] = Counter(
        weight for _, weight in network.named_parameters(remove_duplicate=False)
    )
    for name, layer in adapter_layers(network).items():
        if uses[getattr(layer.get_base_layer(), "weight", None)] > 1:
            raise RelitError(
                f"{name} shares its weight with another layer, so an adapter on it cannot be "
                "merged; list it in modules_to_save instead"
            )


def _head(network: Any) -> set[nn.Parameter]:
    if network.get_output_embeddings() is not None:  # A language model's head is part of its base.
        return set()
    return set(network.parameters()) - set(network.base_model.parameters())


def _named_weights(network: nn.Module, endings: Collection[str]) -> set[nn.Parameter]:
    weights: set[nn.Parameter] = set()
    for ending in endings:
        parts = [m for name, m in network.named_modules() if re.fullmatch(_ending(ending), name)]
        # peft lists both of these for every classifier, whichever it has.
        if not parts and ending not in ("classifier", "score"):
            raise RelitError(f"lora's modules_to_save names {ending!r}, which the network lacks")
        weights |= {weight for part in parts for weight in part.parameters()}
    return weights


def _own_weights(module: nn.Module) -> set[nn.Parameter]:
    return set(module.parameters(recurse=False))


def _ending(name: str) -> str:
    return rf"(.*\.)?{re.escape(name)}"
