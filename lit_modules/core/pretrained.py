"""A module's network and tokenizer: where they come from, and how they are stored."""

import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, Self

import torch
from lightning import LightningModule
from safetensors.torch import load_model, save_model
from torch import nn
from transformers import GenerationConfig, PretrainedConfig, PreTrainedModel
from transformers.utils import CONFIG_NAME

from relit.models import loading
from relit.run import versions
from relit.run.export import WEIGHTS_FILE
from relit.runtime.errors import RelitError
from relit.runtime.log import log
from relit.tasks.handshake import DataOffer, ModelOffer


class PretrainedModule(LightningModule):
    model: Any
    tokenizer: Any
    # Options that change speed only, and so may differ on a resume.
    _free_on_resume: tuple[str, ...] = ("packing", "compile")

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # In place of save_hyperparameters, which deep-copies a ready network and keeps objects
        # that a checkpoint could not load with weights_only=True.
        module = super().__new__(cls)
        given = inspect.signature(cls.__init__).bind_partial(module, *args, **kwargs)
        given.apply_defaults()
        arguments: dict[str, Any] = {}
        for name, value in list(given.arguments.items())[1:]:
            kind = given.signature.parameters[name].kind
            if kind is not inspect.Parameter.VAR_POSITIONAL:
                arguments |= value if kind is inspect.Parameter.VAR_KEYWORD else {name: value}
        if isinstance(arguments.get("pretrained"), PretrainedConfig):
            arguments["pretrained"] = arguments["pretrained"].to_diff_dict()
            arguments["pretrained"].pop("transformers_version", None)
        module.__dict__["_arguments"] = versions.plain(arguments)
        module.__dict__["_objects"] = [n for n, v in arguments.items() if versions.has_object(v)]
        return module

    def __init__(self) -> None:
        super().__init__()
        self._set_hparams(self.__dict__.pop("_arguments"))
        self._log_hyperparams = True

    def _adopt(
        self,
        pretrained: loading.Pretrained,
        tokenizer: loading.TokenizerSource | None,
        build: Callable[[str | PretrainedConfig], nn.Module],
    ) -> None:
        """Set `model` and `tokenizer`. `build` is given a name or folder, or else a config."""
        stored = loading.trained_source.get()
        source: Any
        if isinstance(stored, Path):
            if (stored / CONFIG_NAME).exists():
                pretrained, tokenizer = stored, None
            else:  # A custom network, which only the user's own code can build.
                assert isinstance(pretrained, nn.Module)
                load_model(pretrained, stored / WEIGHTS_FILE)
            stored = None
        if stored is not None and stored["config"] and not isinstance(pretrained, nn.Module):
            source = loading.config_from_json(stored["config"])
        else:
            source = loading.resolve(pretrained)
        # from_pretrained returns a network in eval mode, and Lightning would leave it so.
        self.model = (source if isinstance(source, nn.Module) else build(source)).train()
        _align(self.model)
        if stored is not None and (generation := stored.get("generation")):
            self.model.generation_config = GenerationConfig.from_dict(json.loads(generation))
        self.tokenizer = None
        self._tokenizer_files: dict[str, bytes] = {}
        if stored is not None and stored["tokenizer"]:
            self.tokenizer = loading.read_tokenizer(stored["tokenizer"])
            self._tokenizer_files = stored["tokenizer"]
        elif tokenizer is not None:
            self._use_tokenizer(loading.load_tokenizer(tokenizer))
        else:
            self._use_tokenizer(loading.tokenizer_beside(source))

    def _use_tokenizer(self, tokenizer: Any) -> None:
        if tokenizer is not None and tokenizer is not self.tokenizer:
            # Saved before use: calls leave their settings behind in a tokenizer's files.
            self.tokenizer, self._tokenizer_files = tokenizer, loading.tokenizer_files(tokenizer)

    def _use_saved_tokenizer(self, checkpoint: dict[str, Any]) -> None:
        """For a module that did not meet the data, which may have brought the tokenizer."""
        files = checkpoint["relit_blueprint"]["tokenizer"]
        if files and files != self._tokenizer_files:
            self.tokenizer, self._tokenizer_files = loading.read_tokenizer(files), files

    def _offer(self) -> ModelOffer:
        vocab_size = getattr(getattr(self.model, "config", None), "vocab_size", None)
        return ModelOffer(self.tokenizer, vocab_size, loading.max_positions(self.model))

    def _accept(self, offer: DataOffer) -> None:
        self._use_tokenizer(offer.tokenizer)

    def _write_export(self, folder: Path) -> None:
        if hasattr(self.model, "save_pretrained"):
            self.model.save_pretrained(folder)
        else:
            save_model(self.model, str(folder / WEIGHTS_FILE))
        loading.write_tokenizer(self._tokenizer_files, folder)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        versions.stamp(checkpoint)
        rebuildable = isinstance(self.model, PreTrainedModel)
        generation = getattr(self.model, "generation_config", None)
        checkpoint["relit_blueprint"] = loading.Blueprint(
            config=self.model.config.to_json_string(use_diff=False) if rebuildable else None,
            generation=generation.to_json_string() if generation is not None else None,
            tokenizer=self._tokenizer_files,
        )
        checkpoint["relit_objects"] = self._objects

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        versions.check_format(checkpoint, "the checkpoint")

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path | IO[bytes], map_location: Any = "cpu", **kwargs: Any
    ) -> Self:
        """Rebuild a module from a checkpoint alone, with no download and no unpickling.

        Args:
            checkpoint_path: A `.ckpt` file.
            map_location: The device for the weights.
            **kwargs: Arguments to change. Objects, such as metrics, have to be given again.
        """
        strict = kwargs.pop("strict", None) is not False
        kwargs.pop("weights_only", None)
        checkpoint = torch.load(checkpoint_path, map_location="cpu", weights_only=True)
        versions.check_format(checkpoint, checkpoint_path)
        if "relit_blueprint" not in checkpoint:
            raise RelitError(f"{checkpoint_path} was not written by a relit module")
        blueprint = checkpoint["relit_blueprint"]
        if blueprint["config"] is None and "pretrained" not in kwargs:
            raise RelitError(f"{checkpoint_path} holds a custom network; pass one as `pretrained`")
        lost = set(checkpoint["relit_objects"]) - {"pretrained", "tokenizer", *kwargs}
        if lost:
            log.warning(f"a checkpoint cannot hold {', '.join(sorted(lost))}; using the default")
        saved = {k: v for k, v in checkpoint["hyper_parameters"].items() if k not in lost}
        with loading.rebuilding(blueprint):
            module = cls(**saved | kwargs)
        module.on_load_checkpoint(checkpoint)
        module.load_state_dict(checkpoint["state_dict"], strict=strict)
        return module.to(map_location or "cpu")


def _align(network: nn.Module) -> None:
    """Copy weights that from_pretrained left mapped from their file at odd addresses.

    CPU products round by alignment, and a resumed run, which never reads that file, would differ.
    """
    for weight in (*network.parameters(), *network.buffers()):
        if weight.is_cpu and weight.data_ptr() % 64:
            weight.data = weight.data.clone()
