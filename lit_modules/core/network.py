"""A module's network and tokenizer: where they come from, and what the data decides about them."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lightning import LightningModule
from safetensors.torch import load_model
from torch import nn
from transformers import GenerationConfig, PretrainedConfig
from transformers.utils import CONFIG_NAME

from relit.models import loading
from relit.models.cpu.memory import align_weights
from relit.models.heads import classes_of, start_output_layer
from relit.models.hub_kernels import remove_hub_kernels
from relit.models.tokenizer_state import add_tokens, tokenizer_files, tokenizer_key, tokens_beyond
from relit.run import revisions, versions
from relit.run.export import WEIGHTS_FILE
from relit.runtime.errors import RelitError
from relit.runtime.log import log
from relit.tasks.handshake import DataInfo, ModelInfo

from . import checkpoint_export

# The entry of an export's config that holds the module's task options. Its name is a format.
_TASK_OPTIONS = "relit_task_options"


class NetworkModule(LightningModule):
    model: Any
    tokenizer: Any = None
    # While `_rebuilt` makes this module: a checkpoint's blueprint, or the run's export.
    _trained_source: loading.Blueprint | Path | None = None

    def __init__(self) -> None:
        super().__init__()
        # The files of the tokenizer, and its key when they were made.
        self._stored_tokenizer: tuple[str | None, dict[str, bytes]] = (None, {})
        self._tokenizer_fault = ""
        self._added_tokens: Sequence[str] = ()
        self._exported_options: dict[str, Any] = {}
        # Both hold entries of `DataInfo.task`: all that apply, and those that a DataModule gave.
        self._decisions: dict[str, Any] = {}
        self._from_data: dict[str, Any] | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_current_fx_name":  # Lightning sets it dozens of times a step.
            vars(self)[name] = value
            return
        # A subclass may assign a network that `load_network` never saw, such as a teacher.
        if isinstance(value, nn.Module):
            remove_hub_kernels(value)
        super().__setattr__(name, value)

    @revisions.noting
    def load_network(
        self,
        pretrained: loading.Pretrained,
        build: Any,
        *,
        tokenizer: loading.TokenizerSource | None = None,
        added_tokens: Sequence[str] | None = None,
        classes: Sequence[str] | None = None,
    ) -> None:
        """Set `model` and `tokenizer`. On a resume they come from the checkpoint, with no download.

        Args:
            pretrained: A hub name, folder or checkpoint; a config, to start from scratch; or a
                ready network.
            build: One of transformers' auto classes, or a function that makes the network from a
                name or folder, or else from a config.
            tokenizer: A name, folder or tokenizer; the one beside `pretrained` by default.
            added_tokens: Tokens to add to the tokenizer. The embeddings grow to hold them.
            classes: The names of a classifier's outputs. Unless they are the network's own, its
                output layer starts anew.
        """
        if hasattr(build, "from_config"):
            build = partial(loading.build_network, build)
        stored = self._trained_source
        build = partial(checkpoint_export.built_from, build=build)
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
        if classes is not None and tuple(classes) != classes_of(self.model):
            start_output_layer(self.model, classes)
        align_weights(self.model, just_loaded=isinstance(source, str))
        if stored is not None and (generation := stored.get("generation")):
            self.model.generation_config = GenerationConfig.from_dict(json.loads(generation))
        if stored is not None and stored["tokenizer"]:
            self.tokenizer = loading.read_tokenizer(stored["tokenizer"])
            self._tokenizer_files = stored["tokenizer"]
        elif tokenizer is not None:
            self.tokenizer = loading.load_tokenizer(tokenizer)
        else:
            self.tokenizer = checkpoint_export.tokenizer_beside(source, self._note_tokenizer_fault)
        if added_tokens:
            add_tokens(self.tokenizer, self.model, added_tokens)
            self._added_tokens = added_tokens

    def _note_tokenizer_fault(self, fault: str) -> None:
        """It is no error yet, as the data may bring a tokenizer or need none."""
        log.warning(fault)
        self._tokenizer_fault = fault

    @property
    def _tokenizer_files(self) -> dict[str, bytes]:
        """The tokenizer as it is now. Unchanged, it keeps the bytes that a checkpoint gave it."""
        if self.tokenizer is None:
            return {}
        if (key := tokenizer_key(self.tokenizer)) != self._stored_tokenizer[0]:
            self._stored_tokenizer = key, tokenizer_files(self.tokenizer)
        return self._stored_tokenizer[1]

    @_tokenizer_files.setter
    def _tokenizer_files(self, files: dict[str, bytes]) -> None:
        self._stored_tokenizer = tokenizer_key(self.tokenizer), files

    def _use_tokenizer(self, tokenizer: Any) -> None:
        if tokenizer is None or tokenizer is self.tokenizer:
            return
        if lost := [t for t in self._added_tokens if t not in tokenizer.added_tokens_encoder]:
            raise RelitError(f"data.tokenizer lacks the added_tokens {lost}; leave it out")
        self.tokenizer = tokenizer

    def _usable_tokenizer(self, may_be_larger: bool = False) -> Any:
        """For encoding text without a DataModule."""
        if self.tokenizer is None:
            raise RelitError(
                self._tokenizer_fault or "the module has no tokenizer; give it `tokenizer`"
            )
        message = tokens_beyond(self.tokenizer, self.model_info().vocab_size)
        if message and not may_be_larger:
            raise RelitError(message)
        return self.tokenizer

    def _task_options(self, defaults: Mapping[str, Any], **given: Any) -> dict[str, Any]:
        """Each option as given, or else as the network was exported with, or else its default."""
        config = getattr(self.model, "config", None)
        exported = getattr(config, _TASK_OPTIONS, {})
        options = {
            name: exported.get(name, default) if given[name] is None else given[name]
            for name, default in defaults.items()
        }
        # A resume compares the values in force, however they were arrived at.
        self.hparams.update({n: versions.plain(options[n]) for n in options if n in self.hparams})
        self._exported_options = {n: v for n, v in options.items() if v != defaults[n]}
        return options

    def _store_task_options(self) -> None:
        if isinstance(config := getattr(self.model, "config", None), PretrainedConfig):
            options = self._exported_options
            # An object, such as a logits processor, cannot be stored.
            storable = {
                n: versions.plain(v) for n, v in options.items() if not versions.has_object(v)
            }
            if storable or hasattr(config, _TASK_OPTIONS):
                setattr(config, _TASK_OPTIONS, storable)

    # The handshake with the DataModule.

    def model_info(self) -> ModelInfo:
        """What the DataModule is told before it reads any data."""
        vocab_size = getattr(getattr(self.model, "config", None), "vocab_size", None)
        positions = loading.max_positions(self.model)
        classes, fault = classes_of(self.model), self._tokenizer_fault
        return ModelInfo(self.tokenizer, vocab_size, positions, classes, tokenizer_fault=fault)

    def use_data_info(self, info: DataInfo) -> None:
        """Take on what the data decided: from a DataModule, or else from a checkpoint."""
        self._use_tokenizer(info.tokenizer)
        self._decisions |= info.task
        if isinstance(config := getattr(self.model, "config", None), PretrainedConfig):
            config.update(dict(info.task))  # The export holds them there.

    def _meet_data(self, info: DataInfo) -> None:
        self.use_data_info(info)
        self._from_data = dict(info.task)

    def _decided(self, name: str) -> Any:
        """An entry of `DataInfo.task`, which may have come with an export; None if it is unset."""
        return self._decisions.get(name, getattr(getattr(self.model, "config", None), name, None))
