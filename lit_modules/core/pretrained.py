"""What a checkpoint or an export holds of a module, and how the module is made again from it."""

import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, Self

from lightning.pytorch.plugins.io import TorchCheckpointIO
from transformers import PretrainedConfig, PreTrainedModel

from relit.models import loading
from relit.models.saving import write_network
from relit.run import checkpoints, versions
from relit.run.weights import restore
from relit.runtime.errors import RelitError
from relit.runtime.log import log
from relit.tasks.handshake import DataInfo
from relit.tasks.vocabulary import origin_of

from . import checkpoint_export
from .network import NetworkModule


class PretrainedModule(NetworkModule):
    # Options that change speed only, and so may differ on a resume.
    _free_on_resume: tuple[str, ...] = ("packing", "compile", "activation_checkpointing")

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

    @classmethod
    def _rebuilt(cls, source: loading.Blueprint | Path | None, /, **arguments: Any) -> Self:
        """Make a module that skips its base weights. One inside it, such as a teacher, does not."""
        module = cls.__new__(cls, **arguments)
        vars(module)["_trained_source"] = source
        cls.__init__(module, **arguments)
        del vars(module)["_trained_source"]
        return module

    def _compare_with_data(self, saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        """Refuse or report where a checkpoint's entries differ from those of the present data."""

    def _restore(self, saved: Mapping[str, Any], files: dict[str, bytes]) -> None:
        """With the weights comes what their data decided, unless data has just decided anew."""
        now, tokenizer = self._from_data or {}, None
        self._compare_with_data(saved, now)
        if files and files != self._tokenizer_files:
            tokenizer = loading.read_tokenizer(files)
            if self.tokenizer is not None and self._from_data is not None:
                if origin_of(tokenizer) and tokenizer.get_vocab() != self.tokenizer.get_vocab():
                    raise RelitError(
                        "the checkpoint's vocabulary is not the one that this data builds; use its "
                        "training data, or make the module with load_from_checkpoint"
                    )
                tokenizer = None
        open_entries = {k: v for k, v in saved.items() if k not in now and v is not None}
        self.use_data_info(DataInfo(tokenizer, open_entries))
        if tokenizer is not None:
            self._tokenizer_files = files

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # Spawned ranks hand back a bare state dict, whose shapes the data may have decided.
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if hasattr(destination, "_metadata"):
            built = self._tokenizer_files if origin_of(self.tokenizer) else {}
            destination._metadata[prefix[:-1]][versions.DATA_KEY] = [self._decisions.copy(), built]

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, *args: Any, **kwargs: Any
    ) -> None:
        saved, files = local_metadata.get(versions.DATA_KEY, ({}, {}))
        if (old := state_dict.pop(prefix + versions.OLD_VOCABULARY, None)) is not None:
            files = {k: v.encode() for k, v in json.loads(old.cpu().numpy().tobytes()).items()}
        if self._from_data is None or files:
            self._restore(saved if self._from_data is None else {}, files)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args, **kwargs)

    def _write_export(self, folder: Path) -> None:
        self._store_task_options()
        write_network(self.model, self._tokenizer_files, folder)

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
        is_relits = type(self).__module__.startswith("relit.")
        checkpoint[checkpoint_export.CLASSES_KEY] = {
            "module": type(self).__name__ if is_relits else None,
            "network": type(self.model).__name__,
        }
        checkpoint[versions.DATA_KEY] = self._decisions.copy()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        trainer = self._trainer
        # A trainer without Requeue has read its `ckpt_path` unchecked.
        is_unchecked = trainer and type(trainer.strategy.checkpoint_io) is TorchCheckpointIO
        if trainer and is_unchecked and trainer.ckpt_path and Path(trainer.ckpt_path).is_file():
            checkpoints.verify(trainer.ckpt_path)
            checkpoint |= checkpoints.completed(checkpoint, trainer.ckpt_path, lazy=False)
        versions.check_format(checkpoint, "the checkpoint")
        versions.upgrade(checkpoint)
        if "relit_blueprint" in checkpoint:
            self._restore(checkpoint[versions.DATA_KEY], checkpoint["relit_blueprint"]["tokenizer"])

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path | IO[bytes], map_location: Any = "cpu", **kwargs: Any
    ) -> Self:
        """Rebuild a module from a checkpoint alone, with no download and no unpickling.

        Args:
            checkpoint_path: A `.ckpt` file. A sharded run's needs its `.parts` folder beside it.
            map_location: The device for the weights.
            **kwargs: Arguments to change. Objects, such as metrics, have to be given again.
        """
        strict = kwargs.pop("strict", None) is not False
        kwargs.pop("weights_only", None)
        checkpoint = checkpoints.read(checkpoint_path)
        if "relit_blueprint" not in checkpoint:
            raise RelitError(f"{checkpoint_path} was not written by a relit module")
        blueprint = checkpoint["relit_blueprint"]
        if blueprint["config"] is None and "pretrained" not in kwargs:
            raise RelitError(f"{checkpoint_path} holds a custom network; pass one as `pretrained`")
        module = cls._rebuilt(blueprint, **cls._arguments_from(checkpoint, kwargs))
        restore(module, checkpoint, strict)
        return module.to(map_location or "cpu")

    @classmethod
    def _arguments_from(
        cls, checkpoint: Mapping[str, Any], given: dict[str, Any]
    ) -> dict[str, Any]:
        lost = set(checkpoint["relit_objects"]) - {"pretrained", "tokenizer", *given}
        if lost:
            log.warning(f"a checkpoint cannot hold {', '.join(sorted(lost))}; using the default")
        saved = {k: v for k, v in checkpoint["hyper_parameters"].items() if k not in lost}
        return saved | given
