"""Writing a network so that `from_pretrained` reads it."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel
from transformers.utils import GENERATION_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME

from relit.models.loading import write_tokenizer
from relit.models.sharding.deferred import Deferred, values_of
from relit.models.sharding.stand_in import with_weights
from relit.run.export import WEIGHTS_FILE, save_state
from relit.run.store.tensors import identity
from relit.runtime import atomic

# A file of deferred weights holds an eighth of the network, within these bounds, or one layer.
_FILES, _LEAST_BYTES, _MOST_BYTES = 8, 2**26, 2**32
# The start of a name up to its layer's number. It is empty for a weight outside the layers.
_LAYER = re.compile(r".*?\.\d+\.|")


def write_network(network: Any, tokenizer_files: Mapping[str, bytes], folder: Path) -> None:
    generation = getattr(network, "generation_config", None)
    if not hasattr(network, "save_pretrained"):
        save_state(network, folder)
    elif generation is None or _is_accepted(generation):
        save_pretrained(network, folder)
    else:
        holders = [part for part in network.modules() if "generation_config" in vars(part)]
        own = [part.generation_config for part in holders]
        try:
            for part in holders:
                part.generation_config = GenerationConfig()
            save_pretrained(network, folder)
        finally:
            for part, config in zip(holders, own, strict=True):
                part.generation_config = config
        generation.to_json_file(folder / GENERATION_CONFIG_NAME)
    write_tokenizer(tokenizer_files, folder)


def _is_accepted(generation: GenerationConfig) -> bool:
    """transformers loads settings that it will not save, such as a temperature with no sampling."""
    try:
        generation.validate(strict=True)
    except ValueError:
        return False
    return True


def save_pretrained(network: Any, folder: Path) -> None:
    """The network's own method. Deferred weights are in memory only one file at a time."""
    state = network.state_dict()
    if not any(isinstance(value, Deferred) for value in state.values()):
        network.save_pretrained(folder)
    elif isinstance(network, PreTrainedModel) and not network._hf_peft_config_loaded:
        _save_in_pieces(network, state, folder)
    else:
        _with_what_it_saves(network).save_pretrained(folder)


def _save_in_pieces(network: Any, state: dict[str, Tensor], folder: Path) -> None:
    written: list[Path] = []
    for names in _pieces(state):
        network.save_pretrained(folder, state_dict=_read(state, names))
        # transformers would take a file with its final name for an earlier export's, and delete it.
        for path in sorted(folder.glob("model*.safetensors")):
            written.append(path.rename(folder / f"piece-{len(written)}"))
    if len(written) == 1:
        written[0].rename(folder / WEIGHTS_FILE)
        return
    files: dict[str, str] = {}
    size = 0
    for number, path in enumerate(written, 1):
        final = path.rename(folder / f"model-{number:05}-of-{len(written):05}.safetensors")
        size += final.stat().st_size
        with safe_open(final, "pt") as file:
            files |= dict.fromkeys(file.keys(), final.name)
    index = {"metadata": {"total_size": size}, "weight_map": files}
    atomic.write_json(folder / SAFE_WEIGHTS_INDEX_NAME, index)


def _pieces(state: dict[str, Tensor]) -> Iterator[list[str]]:
    """A layer's weights stay together, as they may be joined on disk, and so do tied ones."""
    layers: dict[str, list[str]] = defaultdict(list)
    sizes: dict[str, int] = defaultdict(int)
    homes: dict[Hashable, str] = {}
    for name, tensor in state.items():
        if (same := identity(tensor)) not in homes:
            homes[same] = _LAYER.findall(name)[0]
            sizes[homes[same]] += tensor.nbytes
        layers[homes[same]].append(name)
    limit = min(max(sum(sizes.values()) // _FILES, _LEAST_BYTES), _MOST_BYTES)
    piece: list[str] = []
    size = 0
    for layer, names in layers.items():
        if piece and size + sizes[layer] > limit:
            yield piece
            piece, size = [], 0
        piece, size = piece + names, size + sizes[layer]
    yield piece


def _read(state: dict[str, Tensor], names: list[str]) -> dict[str, Tensor]:
    distinct = {identity(state[name]): state[name] for name in names}
    values = {same: values_of(tensor) for same, tensor in distinct.items()}
    return {name: values[identity(state[name])] for name in names}


def _with_what_it_saves(network: Any) -> Any:
    """peft writes only its adapters and the embeddings. Any other class may need all weights."""
    adapters = set(getattr(network, "peft_config", ()))
    if not adapters:
        return with_weights(network, values_of)
    needed = {w for name, w in network.named_parameters() if adapters & set(name.split("."))}
    for layer in (network.get_input_embeddings(), network.get_output_embeddings()):
        needed.update(() if layer is None else layer.parameters())
    return with_weights(network, lambda w: values_of(w) if w in needed or w.dim() < 2 else w)
