"""Writing a network so that `from_pretrained` reads it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_model
from transformers import GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME

from relit.models.loading import write_tokenizer
from relit.run.export import WEIGHTS_FILE


def write_network(network: Any, tokenizer_files: Mapping[str, bytes], folder: Path) -> None:
    generation = getattr(network, "generation_config", None)
    if not hasattr(network, "save_pretrained"):
        save_model(network, str(folder / WEIGHTS_FILE))
    elif generation is None or _is_accepted(generation):
        network.save_pretrained(folder)
    else:
        holders = [part for part in network.modules() if "generation_config" in vars(part)]
        own = [part.generation_config for part in holders]
        try:
            for part in holders:
                part.generation_config = GenerationConfig()
            network.save_pretrained(folder)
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
