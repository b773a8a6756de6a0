"""Networks and tokenizers from a hub name, a folder, a config or a checkpoint's blueprint."""

import copy
import json
import logging
import tempfile
import textwrap
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import torch
from huggingface_hub import try_to_load_from_cache
from torch import nn
from transformers import AutoConfig, AutoTokenizer, PretrainedConfig, PreTrainedTokenizerBase
from transformers.utils import CONFIG_NAME

from relit.models.byte_tokenizer import byte_tokenizer
from relit.models.config_keys import warn_of_unread_keys
from relit.models.hub_kernels import refusing_hub_kernels, remove_hub_kernels
from relit.models.sharding.deferred import leaving_mapped
from relit.run.revisions import pinned
from relit.runtime.errors import RelitError
from relit.runtime.log import log

# Path comes last, or jsonargparse would write any other value to config.yaml as its str().
Pretrained = str | dict[str, Any] | PretrainedConfig | nn.Module | Path
TokenizerSource = str | PreTrainedTokenizerBase | Path

# A loaded network's attribute with the names of the weights that its files lacked.
UNTRAINED = "_relit_untrained"
_TOKENIZER_FILES = ("tokenizer*", "vocab.*", "*.model", "*.spm")
_LONGEST_CAUSE = 500


class Blueprint(TypedDict):
    """All that a checkpoint needs, besides its weights, to rebuild a module offline."""

    config: str | None
    generation: str | None
    tokenizer: dict[str, bytes]
    # The checkpoint holds adapters without their base, which has to be loaded again.
    needs_base: NotRequired[bool]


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
    from_file = isinstance(pretrained, str | Path)
    if isinstance(pretrained, str | Path):
        if not (Path(pretrained).is_file() and Path(pretrained).suffix.lower() == ".json"):
            return str(pretrained)
        with explained("config", pretrained):
            pretrained = json.loads(Path(pretrained).read_bytes())
    if isinstance(pretrained, Mapping):
        if "model_type" not in pretrained:
            raise RelitError("a config given as `pretrained` needs a model_type, such as bert")
        with explained("config of type", pretrained["model_type"]):
            pretrained = AutoConfig.for_model(**pretrained)
    if isinstance(pretrained, nn.Module):
        remove_hub_kernels(pretrained)
        if getattr(pretrained, "_keys_to_ignore_on_save", None):
            _freeze_fixed_tables(pretrained)
        return pretrained
    assert isinstance(pretrained, PretrainedConfig)
    warn_of_unread_keys(pretrained, only_near_misses=from_file or bool(pretrained.name_or_path))
    # A run writes to its config, and the caller's must still describe the same run afterwards.
    return copy.deepcopy(pretrained)


def config_from_json(text: str) -> PretrainedConfig:
    return AutoConfig.for_model(**json.loads(text))


def build_network(auto_class: Any, source: str | PretrainedConfig) -> nn.Module:
    # Always float32, whatever was stored: the trainer's precision decides the rest.
    if isinstance(source, str):
        with explained("model", source):
            return _from_pretrained(auto_class, source)
    with explained("model of type", source.model_type), refusing_hub_kernels():
        return auto_class.from_config(source, dtype=torch.float32, trust_remote_code=False)


def load_config(source: str) -> PretrainedConfig:
    name, revision = pinned(source, "model")
    with explained("model", source):
        return AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)


def load_network(kind: Any, source: str | Path, **options: Any) -> Any:
    """`kind.from_pretrained`, in float32 and with no code from the hub."""
    name, options["revision"] = pinned(source, "model")
    with refusing_hub_kernels(), leaving_mapped():
        return kind.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False, use_kernels=False, **options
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
        setattr(network, UNTRAINED, missing)
        if not any(name.startswith(body) for name in missing):
            held.clear()
            if missing:
                log.info(f"{source} has no {', '.join(missing)}; they start untrained")
        _freeze_fixed_tables(network)
        return network
    finally:
        reporter.removeFilter(hold)
        for record in held:
            reporter.handle(record)


def _freeze_fixed_tables(network: Any) -> None:
    """from_pretrained makes every weight trainable, even sinusoidal positions.

    A resumed run builds them frozen, and Marian's export leaves them out.
    """
    with torch.device("meta"), refusing_hub_kernels():
        as_built = type(network)(copy.deepcopy(network.config))
    fixed = {name for name, weight in as_built.named_parameters() if not weight.requires_grad}
    for name, weight in network.named_parameters():
        if name in fixed:
            weight.requires_grad_(False)


def load_tokenizer(source: TokenizerSource) -> PreTrainedTokenizerBase:
    if not isinstance(source, str | Path):
        return source
    if source == "bytes":
        return byte_tokenizer()
    name, revision = pinned(source, "model")
    with explained("tokenizer", source), warnings.catch_warnings():
        # Marian's tokenizer asks for this package, but never calls it to encode.
        warnings.filterwarnings("ignore", "Recommended: pip install sacremoses")
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                name, revision=revision, trust_remote_code=False
            )
        except OSError:
            raise
        except Exception as error:
            # The backends raise all kinds, and name a missing package only after several lines.
            cause = textwrap.shorten(f"{type(error).__name__}: {error}", _LONGEST_CAUSE)
            raise RelitError(f"cannot load the tokenizer {source}: {cause}") from error
    # Given a folder with only a model in it, transformers makes up an empty tokenizer.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise RelitError(f"cannot load the tokenizer {source}: it has no vocabulary")
    return tokenizer


def tokenizer_beside(
    source: str | PretrainedConfig | nn.Module, report: Callable[[str], None] = log.warning
) -> PreTrainedTokenizerBase | None:
    """The tokenizer stored where `source` came from. If there is none, the data may bring one."""
    name = source if isinstance(source, str) else getattr(source, "name_or_path", "")
    try:
        return load_tokenizer(name) if name else None
    except RelitError as error:
        if _has_tokenizer_files(name):
            report(str(error))
        return None


def _has_tokenizer_files(name: str) -> bool:
    folder = Path(name)
    if not folder.is_dir():
        # What a hub repository has of a tokenizer was just downloaded beside its config.
        with suppress(ValueError):
            name, revision = pinned(name, "model")
            config = try_to_load_from_cache(name, CONFIG_NAME, revision=revision)
            if isinstance(config, str):
                folder = Path(config).parent
    return any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES)


def write_tokenizer(files: Mapping[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        (folder / Path(name).name).write_bytes(content)


def read_tokenizer(files: Mapping[str, bytes]) -> PreTrainedTokenizerBase:
    folder = tempfile.TemporaryDirectory()
    write_tokenizer(files, Path(folder.name))
    tokenizer = load_tokenizer(folder.name)
    if tokenizer.is_fast:
        folder.cleanup()
    else:  # A SentencePiece tokenizer reads its files again whenever it is copied or unpickled.
        weakref.finalize(tokenizer, folder.cleanup)
    return tokenizer


def max_positions(network: nn.Module) -> int | None:
    """The longest input that the network's learned positions cover, if it has any."""
    embeddings = getattr(getattr(network, "base_model", None), "embeddings", None)
    table = getattr(embeddings, "position_embeddings", None)
    if isinstance(table, nn.Embedding) and table.padding_idx is not None:
        return table.num_embeddings - table.padding_idx - 1  # RoBERTa counts from past the pad id.
    limit = getattr(getattr(network, "config", None), "max_position_embeddings", None)
    return limit if limit is not None and limit > 0 else None
