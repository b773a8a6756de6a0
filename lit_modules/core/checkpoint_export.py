"""From a checkpoint alone to an export, with no config, download or code of the user's."""

import inspect
import json
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import GenerationConfig, PretrainedConfig, PreTrainedModel

from relit.models import loading
from relit.models.hub_kernels import refusing_hub_kernels
from relit.models.pixel import PixelClassifier, PixelLM, PixelMAE
from relit.models.saving import write_network
from relit.models.sharding.deferred import deferring
from relit.run import checkpoints
from relit.run.export import export, replace_export
from relit.run.weights import restore
from relit.runtime.errors import RelitError
from relit.runtime.log import log
from relit.runtime.seeds import globals_kept

# The names of the module's class, if it is one of relit's, and of its network's class.
CLASSES_KEY = "relit_classes"
# With `lora`: the fingerprint and the source of the base, which the checkpoint leaves out.
BASE_KEY = "relit_base"
# Checkpoints with no such names come from relit 0.1.0, whose modules had one of these heads.
_EARLIER_HEADS = (
    transformers.MODEL_FOR_QUESTION_ANSWERING_MAPPING,
    transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
)


def export_checkpoint(path: Path, folder: Path) -> None:
    """Write what the end of the run would have exported, had it ended at this checkpoint."""
    # No machine may be able to hold the model that was sharded.
    with deferring() if checkpoints.is_sharded(path) else nullcontext():
        _export(path, checkpoints.read(path), folder)


def _export(path: Path, checkpoint: dict[str, Any], folder: Path) -> None:
    weights = {k: v for k, v in checkpoint["state_dict"].items() if isinstance(v, Tensor)}
    # A checkpoint does not say which weights are trainable, and an infinite one may be a mask.
    if spoilt := next((name for name, one in weights.items() if one.isnan().any()), None):
        raise RelitError(f"{path} is of a run that had diverged: {spoilt} holds NaN")
    if "relit_blueprint" not in checkpoint:
        export(_Weights(weights), folder)
    elif BASE_KEY in checkpoint:
        export(_adapted_module(path, checkpoint), folder)
    elif (module := _relits_module(path, checkpoint)) is not None:
        export(module, folder)
    else:
        _export_network(checkpoint, weights, folder)


def is_checkpoint(pretrained: Any) -> bool:
    """Any file but a config is taken for one, and so is a missing file with the usual suffix."""
    if not isinstance(pretrained, str | Path):
        return False
    path = Path(pretrained)
    return (
        path.suffix.lower() != ".json"
        if path.is_file()
        else path.suffix == ".ckpt" and not path.is_dir()
    )


def built_from(source: Any, build: Callable[[Any], nn.Module]) -> nn.Module:
    """`build(source)`, where a checkpoint stands for its export."""
    if not is_checkpoint(source):
        return build(source)
    _blueprint(source)
    with tempfile.TemporaryDirectory() as scratch:
        with globals_kept():  # A new head then starts as it would from the export.
            export_checkpoint(Path(source), Path(scratch))
        network = build(scratch)
    for part in network.modules():  # Checkpoints hold this name, and must not differ by chance.
        if isinstance(part, PreTrainedModel) and part.config.name_or_path == scratch:
            part.name_or_path = part.config.name_or_path = source
    return network


def tokenizer_beside(source: Any, report: Callable[[str], None] = log.warning) -> Any:
    """Like `loading.tokenizer_beside`, but a checkpoint holds its tokenizer within."""
    if not is_checkpoint(source):
        return loading.tokenizer_beside(source, report)
    files = _blueprint(source)["tokenizer"]
    return loading.read_tokenizer(files) if files else None


def _blueprint(path: str) -> loading.Blueprint:
    blueprint = checkpoints.read_outline(path).get("relit_blueprint")
    if blueprint is None or blueprint["config"] is None:
        raise RelitError(
            f"{path} does not describe a transformers network, so it cannot be `pretrained`; "
            "load its state_dict into your own network"
        )
    return blueprint


def _relits_module(path: Path, checkpoint: dict[str, Any]) -> nn.Module | None:
    """None for a user's class, which a checkpoint must not be able to make relit import."""
    settings = checkpoint.get(checkpoints.RESUME_KEY, {}).get("settings", {})
    earlier = {"module": settings.get("model", {}).get("class")}
    name = checkpoint.get(CLASSES_KEY, earlier)["module"]
    package = sys.modules["relit.lit_modules"]  # It imports this file, so it is looked up late.
    if name not in package.__all__ or checkpoint["relit_blueprint"]["config"] is None:
        return None
    kind = getattr(package, name)
    defaults = inspect.signature(kind).parameters
    objects = set(checkpoint["relit_objects"]) - {"pretrained", "tokenizer"}
    # These errors mean that the user gave the module a network of another class.
    with suppress(*() if BASE_KEY in checkpoint else (RuntimeError, RelitError)):
        return kind.load_from_checkpoint(path, **{one: defaults[one].default for one in objects})
    return None


def _adapted_module(path: Path, checkpoint: dict[str, Any]) -> nn.Module:
    """Adapters are merged into their base, so for a user's class a bare module stands in."""
    if (module := _relits_module(path, checkpoint)) is not None:
        return module
    base, name = checkpoint[BASE_KEY], checkpoint[CLASSES_KEY]["network"]
    kind = getattr(transformers, name, None)
    if base["source"] is None or not (isinstance(kind, type) and issubclass(kind, PreTrainedModel)):
        raise RelitError(f"{path} holds only adapters, and their base cannot be loaded from it")
    config: Any = loading.config_from_json(checkpoint["relit_blueprint"]["config"])
    bare = sys.modules["relit.lit_modules"].BaseModule(lora=base["lora"])
    classes = [config.id2label[index] for index in range(config.num_labels)]
    is_classifier = name.endswith("Classification") and len(classes) > 1
    build = partial(loading.build_network, kind)
    bare.load_network(base["source"], build, classes=classes if is_classifier else None)
    restore(bare, checkpoint, strict=False)
    if lacking := bare.state_dict().keys() - checkpoint["state_dict"].keys():
        raise RelitError(f"{path} needs its module's own code: it has no {min(lacking)}")
    return bare


def _export_network(checkpoint: dict[str, Any], weights: dict[str, Tensor], folder: Path) -> None:
    blueprint = checkpoint["relit_blueprint"]
    inside = {k.removeprefix("model."): v for k, v in weights.items() if k.startswith("model.")}
    if others := sorted({name.partition(".")[0] for name in weights} - {"model"}):
        log.info(f"an export holds only the module's `model`, and not its {', '.join(others)}")
    network = None
    if blueprint["config"] is not None:
        with suppress(ValueError):  # Only the user's code may know this model_type.
            config = loading.config_from_json(blueprint["config"])
            network = _network(config, inside, checkpoint.get(CLASSES_KEY, {}).get("network"))
    if network is not None and blueprint.get("generation"):
        network.generation_config = GenerationConfig.from_dict(json.loads(blueprint["generation"]))

    def write(partial: Path) -> None:
        write_network(network or _Weights(inside), blueprint["tokenizer"], partial)
        if network is None and blueprint["config"] is not None:
            (partial / "config.json").write_text(blueprint["config"], encoding="utf-8")

    replace_export(folder, write)


def _network(config: PretrainedConfig, weights: dict[str, Tensor], name: str | None) -> Any:
    """The first of the known classes that has exactly these weights, if any does."""
    kinds: list[Any] = [getattr(transformers, name, None)] if name else []
    kinds += [heads[type(config)] for heads in _EARLIER_HEADS if type(config) in heads]
    kinds += [PixelMAE, PixelClassifier, PixelLM]
    for kind in kinds:
        is_network = isinstance(kind, type) and issubclass(kind, PreTrainedModel)
        if is_network and isinstance(config, kind.config_class):
            with refusing_hub_kernels(), torch.device("meta"):
                fits = kind(config).state_dict().keys() == weights.keys()
            if fits:
                with refusing_hub_kernels():
                    network = kind(config)
                network.load_state_dict(weights)
                return network
    return None


class _Weights(nn.Module):
    """Stands in for a module whose class is not known."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._weights = weights

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:  # type: ignore[override]
        return dict(self._weights)
