"""A module whose network may have LoRA adapters on a base that it neither trains nor stores."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.precision import MixedPrecision
from torch import nn

from relit.models import loading
from relit.models.adapters import layers
from relit.models.adapters.files import (
    SavedAdapter,
    fit_vocabulary,
    is_adapter,
    write_adapter,
)
from relit.models.adapters.frozen_base import FrozenBase
from relit.run import revisions, versions
from relit.runtime.errors import RelitError
from relit.runtime.log import log
from relit.tasks.handshake import DataInfo
from relit.tasks.vocabulary import origin_of

from . import checkpoint_export
from .pretrained import PretrainedModule


class AdaptedModule(PretrainedModule):
    def __init__(self, lora: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        if lora is not None:
            layers.lora_config(lora)  # A mistake in it shows before a large base is loaded.
        self._lora = None if lora is None else dict(lora)
        self._base: FrozenBase | None = None
        # These are the lasting names of `pretrained` and of the base. They differ for an adapter.
        self._source: str | None = None
        self._base_name = ""

    def load_network(
        self,
        pretrained: loading.Pretrained,
        build: Any,
        *,
        tokenizer: loading.TokenizerSource | None = None,
        added_tokens: Sequence[str] | None = None,
        classes: Sequence[str] | None = None,
    ) -> None:
        load = partial(
            super().load_network, tokenizer=tokenizer, added_tokens=added_tokens, classes=classes
        )
        stored = self._trained_source
        if isinstance(stored, Path):  # The run's export is merged already.
            return load(pretrained, build)
        needs_files = stored is None or stored.get("needs_base")
        if stored is not None and needs_files:
            self._trained_source = _tokenizer_only(stored)
        adapter = self._read_adapter(pretrained) if needs_files else None
        if self._lora is None and adapter is None:
            return load(pretrained, build)
        if adapter is not None:
            beside = checkpoint_export.tokenizer_beside(adapter.source)
            load = partial(load, tokenizer=beside if tokenizer is None else tokenizer)
        as_loaded: dict[nn.Parameter, torch.Size] = {}

        def build_base(source: Any) -> nn.Module:
            auto = hasattr(build, "from_config")
            network = loading.build_network(build, source) if auto else build(source)
            if isinstance(source, str):
                as_loaded.update(_shapes(network))
            if adapter is not None:
                adapter.shape(network)
            return network

        if isinstance(pretrained, nn.Module):
            as_loaded.update(_shapes(pretrained))
        base = pretrained if adapter is None else adapter.base
        load(base, build_base)
        commits = revisions.used_by(self)
        if isinstance(pretrained, str | Path):
            self._source = revisions.lasting_name(pretrained, commits)
        if not as_loaded:
            log.warning("lora freezes a base that is made from a config, and so stays random")
        else:
            name = base if isinstance(base, str | Path) else getattr(base, "name_or_path", "")
            self._base_name = revisions.lasting_name(name, commits)
        return self._add_adapters(adapter, as_loaded, bool(added_tokens))

    @revisions.noting
    def _read_adapter(self, pretrained: loading.Pretrained) -> SavedAdapter | None:
        return SavedAdapter.read(str(pretrained)) if is_adapter(pretrained) else None

    def _add_adapters(
        self, adapter: SavedAdapter | None, as_loaded: dict[nn.Parameter, torch.Size], grown: bool
    ) -> None:
        network, settings = self.model, self._lora or {}
        loadable = {w for w in network.parameters() if as_loaded.get(w) == w.shape}
        # A base made from a config is frozen too, but is nowhere else, so checkpoints hold it.
        new = set(network.parameters()) - loadable if as_loaded else set()
        if grown:
            new |= _embeddings(network)
        if adapter is not None:
            settings, self._lora = adapter.settings_with(settings), adapter.notes.get("lora", {})
        layers.add_adapters(network, settings, new)
        self._base = FrozenBase(network.train(), loadable)
        if adapter is not None:
            if "base" in adapter.notes:
                self._base.match(network, adapter.notes["base"], adapter.base)
            adapter.load_into(network)
        trained = sum(weight.numel() for weight in network.parameters() if weight.requires_grad)
        log.info(f"lora trains {trained:,} of {network.num_parameters():,} weights")

    # The base's precision.

    def setup(self, stage: str) -> None:
        self._cast_base()

    def use_data_info(self, info: DataInfo) -> None:
        if self._base is not None and self.tokenizer is None and origin_of(info.tokenizer):
            for weight in _embeddings(self.model):  # Their rows get new meanings, at any size.
                weight.requires_grad_(True)
        super().use_data_info(info)
        self._cast_base()  # The data may have replaced a layer, and callbacks may copy the module.

    def _cast_base(self) -> None:
        base, trainer = self._base, self._trainer
        if base is None:
            return
        if trainer is not None and trainer.precision == "bf16-true":
            log.info("with lora, bf16-true runs as bf16-mixed: a bf16 base, and float32 adapters")
            device = trainer.strategy.root_device.type
            trainer.strategy.precision_plugin = MixedPrecision("bf16-mixed", device)
        if trainer is not None and trainer.precision == "16-true":
            raise RelitError("adapters cannot train in 16-true; use bf16-mixed or 16-mixed")
        wanted = torch.bfloat16 if trainer and trainer.precision == "bf16-mixed" else torch.float32
        base.hold_in(self.model, base.dtype if trainer is None else wanted)

    # Checkpoints and exports.

    def state_dict(self, *args: Any, prefix: str = "", **kwargs: Any) -> Any:
        state = super().state_dict(*args, prefix=prefix, **kwargs)
        for name in self._base_weights():
            del state[f"{prefix}model.{name}"]
        return state

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        for name, weight in self._base_weights().items():
            state_dict.setdefault(f"{prefix}model.{name}", weight.detach())
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _base_weights(self) -> dict[str, nn.Parameter]:
        return {} if self._base is None else self._base.weights(self.model)

    def _settings_of_adapters(self) -> dict[str, Any]:
        """For a resume to compare, as a ready network is otherwise only the name of its class."""
        return layers.adapter_settings(getattr(self, "model", None)) if self._base is None else {}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if self._base is not None:
            checkpoint["relit_blueprint"]["needs_base"] = True
            about = {"source": self._source, "lora": versions.plain(self._lora)}
            checkpoint[checkpoint_export.BASE_KEY] = self._base.fingerprint(self.model) | about

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if (fingerprint := checkpoint.get(checkpoint_export.BASE_KEY)) is not None:
            if self._base is None:
                raise RelitError(f"the checkpoint holds adapters; set lora: {fingerprint['lora']}")
            self._base.match(self.model, fingerprint, self._source or "`pretrained`")
        super().on_load_checkpoint(checkpoint)
        if fingerprint is not None:
            weights = {k.removeprefix("model."): v for k, v in checkpoint["state_dict"].items()}
            fit_vocabulary(self.model, weights)
            self._cast_base()

    @classmethod
    def _arguments_from(
        cls, checkpoint: Mapping[str, Any], given: dict[str, Any]
    ) -> dict[str, Any]:
        base = checkpoint.get(checkpoint_export.BASE_KEY)
        if base is not None and base["hashes"] and "pretrained" not in given:
            if base["source"] is None:
                raise RelitError(
                    "the checkpoint holds only adapters; pass their base as `pretrained`"
                )
            given = given | {"pretrained": base["source"]}
        return super()._arguments_from(checkpoint, given)

    def _write_export(self, folder: Path) -> None:
        live = self.model
        try:
            self.model = layers.merged(live) if layers.needs_merging(live) else live
            super()._write_export(folder)
        finally:
            self.model = live

    @property
    def _exports_adapter(self) -> bool:
        return self._base is not None

    def _write_adapter(self, folder: Path) -> None:
        assert self._base is not None
        self._store_task_options()
        entries = self.model.config.to_dict().items()
        config = {k: v for k, v in entries if k.startswith("relit_") or k in self._decisions}
        # Whoever loads it on the stored base has not rounded that.
        base = self._base.fingerprint(self.model) | {"rounded": False}
        notes = {"lora": versions.plain(self._lora), "base": base, "config": config}
        write_adapter(self.model, self._base_name, notes, folder)
        loading.write_tokenizer(self._tokenizer_files, folder)


def _tokenizer_only(blueprint: loading.Blueprint) -> loading.Blueprint:
    """Its config would give a random base, so the network is made as at the first start."""
    files = blueprint["tokenizer"]
    # A vocabulary that the data built has to resize the network again, and comes with the weights.
    is_built = files and origin_of(loading.read_tokenizer(files))
    return {"config": None, "generation": None, "tokenizer": {} if is_built else files}


def _embeddings(network: Any) -> set[nn.Parameter]:
    tables = (network.get_input_embeddings(), network.get_output_embeddings())
    return {weight for table in tables if table is not None for weight in table.parameters()}


def _shapes(network: nn.Module) -> dict[nn.Parameter, torch.Size]:
    """Those of the weights that came from disk."""
    untrained = getattr(network, loading.UNTRAINED, ())
    return {w: w.shape for name, w in network.named_parameters() if name not in untrained}
