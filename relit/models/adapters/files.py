"""A folder of adapters in peft's format, with a file of relit's for what that format leaves out."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME, cached_file, is_peft_available

from relit.models.adapters.layers import adapter_layers, import_peft
from relit.models.heads import classes_of, start_output_layer
from relit.models.loading import explained
from relit.models.sharding.deferred import values_of
from relit.run import versions
from relit.run.revisions import pinned
from relit.runtime import atomic
from relit.runtime.errors import RelitError

_CONFIG, _WEIGHTS, _NOTES = "adapter_config.json", "adapter_model.safetensors", "relit_adapter.json"
# peft names each weight from its own two wrappers down.
_PREFIX = "base_model.model."
_TASK_TYPES = {
    "ForQuestionAnswering": "QUESTION_ANS",
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
}


def is_adapter(source: Any) -> bool:
    """Whether a folder or hub repository holds adapters, and no model of its own."""
    if not isinstance(source, str | Path) or not (Path(source).is_dir() or is_peft_available()):
        return False
    return bool(_find(source, _CONFIG)) and not _find(source, CONFIG_NAME)


def _find(source: str | Path, name: str) -> str | None:
    if Path(source).exists():
        return str(path) if (path := Path(source, name)).is_file() else None
    repository, revision = pinned(source, "model")
    with suppress(OSError, ValueError):  # Loading meets the same failure, and names its cause.
        return cached_file(repository, name, revision=revision)
    return None


@dataclass
class SavedAdapter:
    source: str
    base: str
    settings: dict[str, Any]
    weights: dict[str, Tensor]
    # It is empty for an adapter that relit did not write.
    notes: dict[str, Any]

    @classmethod
    def read(cls, source: str) -> "SavedAdapter":
        peft = import_peft()
        place, revision = pinned(source, "model")
        with explained("adapter", source):
            config = peft.PeftConfig.from_pretrained(place, revision=revision)
            weights = peft.load_peft_weights(place, device="cpu", revision=revision)
        if not isinstance(config, peft.LoraConfig):
            raise RelitError(f"{source} is no LoRA; give it as a PeftModel that you load yourself")
        if not config.base_model_name_or_path:
            raise RelitError(f"{source} names no base; set base_model_name_or_path in {_CONFIG}")
        notes = atomic.read_json(Path(path)) if (path := _find(source, _NOTES)) else {}
        versions.check_format(notes, source)
        settings = {
            name: sorted(value) if isinstance(value, set) else value
            for name, value in config.to_dict().items()
            if config.__dataclass_fields__[name].init and value is not None
        }
        weights = {name.removeprefix(_PREFIX): weight for name, weight in weights.items()}
        base = config.base_model_name_or_path
        if config.revision and not Path(base).exists():
            base += f"@{config.revision}"
        return cls(source, base, settings, weights, notes)

    def settings_with(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The module's `lora` may repeat the adapter's settings, and change its dropout."""
        for name, value in given.items():
            saved = (self.settings.get(name), self.notes.get("lora", {}).get(name))
            spellings = (value, sorted(value) if isinstance(value, list) else value)
            if name != "lora_dropout" and not any(one in saved for one in spellings):
                raise RelitError(
                    f"lora's {name} is {value!r}, but {self.source} has {saved[0]!r:.100}; "
                    "leave out `lora` to train it on, or start new adapters from the merged model"
                )
        return self.settings | {k: v for k, v in given.items() if k == "lora_dropout"}

    def shape(self, network: Any) -> None:
        """Give the bare base the head, the vocabulary and the config that it had in training."""
        if (classes := self.notes.get("classes")) and tuple(classes) != classes_of(network):
            start_output_layer(network, classes if classes[1:] else None)
        fit_vocabulary(network, self.weights)
        network.config.update(self.notes.get("config", {}))
        if path := _find(self.source, GENERATION_CONFIG_NAME):
            network.generation_config = GenerationConfig.from_dict(atomic.read_json(Path(path)))

    def load_into(self, network: Any) -> None:
        names_of = defaultdict(list)
        for name, weight in network.named_parameters(remove_duplicate=False):
            names_of[weight].append(name)
        for tied in names_of.values():
            found = [self.weights[name] for name in tied if name in self.weights]
            if found and (len(found) < len(tied) or not all(map(found[0].equal, found))):
                raise RelitError(
                    f"{self.source} has trained {' and '.join(tied)} apart, which the base ties; "
                    "give it as a PeftModel that you load yourself"
                )
        peft = import_peft()
        own = peft.get_peft_model_state_dict(network, save_embedding_layers=False)
        try:
            result = peft.set_peft_model_state_dict(network, dict(self.weights))
        except RuntimeError as error:
            cause = str(error).splitlines()[-1].strip()
            raise RelitError(f"{self.source} does not fit {self.base}: {cause}") from error
        if strays := [*result.unexpected_keys, *(own.keys() - self.weights.keys())]:
            raise RelitError(f"{self.source} does not fit a {type(network).__name__}: {strays[0]}")


def fit_vocabulary(network: Any, weights: Mapping[str, Tensor]) -> None:
    """Resize the embeddings to those among `weights`, if they are."""
    table = network.get_input_embeddings()
    name = next(name for name, module in network.named_modules() if module is table)
    saved = weights.get(f"{name}.weight")
    if saved is not None and len(saved) != len(table.weight):
        network.resize_token_embeddings(len(saved), mean_resizing=False)


def write_adapter(network: Any, base: str, notes: dict[str, Any], folder: Path) -> None:
    """Write the adapters and whatever else trains, so that `PeftModel.from_pretrained` has all."""
    layers = adapter_layers(network)
    whole = _trained_whole(network, list(layers))
    weights = import_peft().get_peft_model_state_dict(network, save_embedding_layers=False)
    for name in whole:
        weights |= network.get_submodule(name).state_dict(prefix=f"{name}.")
    stored = {_PREFIX + name: values_of(w).cpu().float().clone() for name, w in weights.items()}
    save_file(stored, folder / _WEIGHTS, {"format": "pt"})

    config = copy.copy(network.peft_config["default"])
    # Lists, unlike peft's sets, are written in the same order by every process.
    targeted = [name for name, layer in layers.items() if not hasattr(layer, "parameter_name")]
    config.target_modules, config.exclude_modules = targeted, None
    config.layers_to_transform = config.layers_pattern = None
    config.modules_to_save, config.task_type = whole or None, _task_type(network)
    name, _, revision = (base, "", "") if Path(base).is_absolute() else base.partition("@")
    config.base_model_name_or_path, config.revision = name, revision or None
    config.inference_mode = True
    config.save_pretrained(folder)

    generation = getattr(network, "generation_config", None)
    if generation is not None:  # peft takes the base's, which may lack a chat's stop token.
        generation.to_json_file(folder / GENERATION_CONFIG_NAME)
    notes = notes | {"classes": None if network.get_output_embeddings() else classes_of(network)}
    versions.stamp(notes)
    atomic.write_json(folder / _NOTES, notes)


def _trained_whole(network: Any, wrapped: list[str]) -> list[str]:
    """The outermost modules that have no adapter, and in which every weight trains."""
    found: list[str] = []
    for name, module in network.named_modules(remove_duplicate=False):
        weights = list(module.parameters())
        is_inside = name.startswith(tuple(f"{outer}." for outer in (*wrapped, *found)))
        if weights and not is_inside and all(weight.requires_grad for weight in weights):
            found += [] if adapter_layers(module) else [name]
    return found


def _task_type(network: Any) -> str | None:
    if network.get_output_embeddings() is not None:
        return "SEQ_2_SEQ_LM" if network.config.is_encoder_decoder else "CAUSAL_LM"
    name = type(network).__name__
    return next((kind for ending, kind in _TASK_TYPES.items() if name.endswith(ending)), None)
