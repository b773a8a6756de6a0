"""Networks and tokenizers from a hub name, a folder, a config or a checkpoint's blueprint."""

import copy
import json
import logging
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import nn
from transformers import AutoConfig, AutoTokenizer, PretrainedConfig, PreTrainedTokenizerBase

from relit.models.byte_tokenizer import byte_tokenizer
from relit.models.hub_kernels import refusing_hub_kernels, remove_hub_kernels
from relit.runtime.errors import RelitError
from relit.runtime.log import log

# Path comes last, or jsonargparse would write any other value to config.yaml as its str().
Pretrained = str | dict[str, Any] | PretrainedConfig | nn.Module | Path
TokenizerSource = str | PreTrainedTokenizerBase | Path


class Blueprint(TypedDict):
    """All that a checkpoint needs, besides its weights, to rebuild a module offline."""

    config: str | None
    generation: str | None
    tokenizer: dict[str, bytes]


trained_source: ContextVar[Blueprint | Path | None] = ContextVar("trained_source", default=None)


@contextmanager
def rebuilding(source: Blueprint | Path | None) -> Iterator[None]:
    """Modules made in here skip their base weights, for a checkpoint's or an export's."""
    token = trained_source.set(source)
    try:
        yield
    finally:
        trained_source.reset(token)


@contextmanager
def explained(what: str, source: object) -> Iterator[None]:
    """Turn transformers' failure to load into one line."""
    try:
        yield
    except RelitError:
        raise
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        if cause.startswith("Repo id must"):
            cause = "there is no such folder, and it is not a hub name"
        raise RelitError(f"cannot load the {what} {source}: {cause}") from error


def resolve(pretrained: Pretrained) -> str | PretrainedConfig | nn.Module:
    """Reduce to a name or folder with weights, a config without, or a ready network."""
    if isinstance(pretrained, str | Path):
        if not (Path(pretrained).is_file() and Path(pretrained).suffix.lower() == ".json"):
            return str(pretrained)
        with explained("config", pretrained):
            pretrained = json.loads(Path(pretrained).read_bytes())
    if isinstance(pretrained, Mapping):
        if "model_type" not in pretrained:
            raise RelitError("a config given as `pretrained` needs a model_type, such as bert")
        with explained("config of type", pretrained["model_type"]):
            return AutoConfig.for_model(**pretrained)
    if isinstance(pretrained, nn.Module):
        remove_hub_kernels(pretrained)
        return pretrained
    assert not isinstance(pretrained, Path)
    # A run writes to its config, and the caller's must still describe the same run afterwards.
    return copy.deepcopy(pretrained) if isinstance(pretrained, PretrainedConfig) else pretrained


def config_from_json(text: str) -> PretrainedConfig:
    return AutoConfig.for_model(**json.loads(text))


def build_network(auto_class: Any, source: str | PretrainedConfig) -> nn.Module:
    # Always float32, whatever was stored: the trainer's precision decides the rest.
    if isinstance(source, str):
        with explained("model", source):
            return _from_pretrained(auto_class, source)
    with explained("model of type", source.model_type), refusing_hub_kernels():
        return auto_class.from_config(source, dtype=torch.float32, trust_remote_code=False)


def load_network(kind: Any, source: str | Path, **options: Any) -> Any:
    """`kind.from_pretrained`, in float32 and with no code from the hub."""
    with refusing_hub_kernels():
        return kind.from_pretrained(
            source, dtype=torch.float32, trust_remote_code=False, use_kernels=False, **options
        )


def _from_pretrained(auto_class: Any, source: str) -> nn.Module:
    """A new head is what fine-tuning is for, so it gets a line in place of a warning's table."""
    reporter, held = logging.getLogger("transformers.modeling_utils"), []

    def hold(record: logging.LogRecord) -> bool:
        if is_report := "LOAD REPORT" in record.getMessage():
            held.append(record)
        return not is_report

    reporter.addFilter(hold)
    try:
        network, found = load_network(auto_class, source, output_loading_info=True)
        missing, body = sorted(found["missing_keys"]), f"{network.base_model_prefix}."
        if not any(name.startswith(body) for name in missing):
            held.clear()
            if missing:
                log.info(f"{source} has no {', '.join(missing)}; they start untrained")
        return network
    finally:
        reporter.removeFilter(hold)
        for record in held:
            reporter.handle(record)


def load_tokenizer(source: TokenizerSource) -> PreTrainedTokenizerBase:
    if not isinstance(source, str | Path):
        return source
    if source == "bytes":
        return byte_tokenizer()
    with explained("tokenizer", source):
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    # Given a folder with only a model in it, transformers makes up an empty tokenizer.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise RelitError(f"cannot load the tokenizer {source}: it has no vocabulary")
    return tokenizer


def tokenizer_beside(source: str | PretrainedConfig | nn.Module) -> PreTrainedTokenizerBase | None:
    """The tokenizer stored where `source` came from. If there is none, the data may bring one."""
    name = source if isinstance(source, str) else getattr(source, "name_or_path", "")
    try:
        return load_tokenizer(name) if name else None
    except RelitError:
        return None


def tokenizer_files(tokenizer: PreTrainedTokenizerBase) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        files = sorted(path for path in Path(folder).iterdir() if path.is_file())
        return {path.name: path.read_bytes() for path in files}


def write_tokenizer(files: Mapping[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        (folder / Path(name).name).write_bytes(content)


def read_tokenizer(files: Mapping[str, bytes]) -> PreTrainedTokenizerBase:
    with tempfile.TemporaryDirectory() as folder:
        write_tokenizer(files, Path(folder))
        return load_tokenizer(folder)


def max_positions(network: nn.Module) -> int | None:
    """The longest input that the network's learned positions cover, if it has any."""
    embeddings = getattr(getattr(network, "base_model", None), "embeddings", None)
    table = getattr(embeddings, "position_embeddings", None)
    if isinstance(table, nn.Embedding) and table.padding_idx is not None:
        return table.num_embeddings - table.padding_idx - 1  # RoBERTa counts from past the pad id.
    limit = getattr(getattr(network, "config", None), "max_position_embeddings", None)
    return limit if limit is not None and limit > 0 else None
