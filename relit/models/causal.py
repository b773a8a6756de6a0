"""Building a decoder-only network, and fitting it to a vocabulary."""

from typing import Any

from torch import nn
from transformers import (
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoModelForCausalLM,
    GenerationConfig,
    PretrainedConfig,
    PreTrainedModel,
)

from relit.models.loading import build_network
from relit.runtime.errors import RelitError
from relit.runtime.log import log


def build_decoder(source: str | PretrainedConfig) -> nn.Module:
    network: Any = build_network(AutoModelForCausalLM, source)
    config = network.config
    if type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        raise RelitError(
            f"this {config.model_type} model is an encoder, and would see the tokens that it is to "
            "predict; choose a decoder, or set is_decoder in its config"
        )
    if getattr(config, "position_embedding", True) is False:
        table = getattr(network.base_model, "wpe", None)
        if table is None:
            raise RelitError(f"position_embedding: false is for GPT-2, not {config.model_type}")
        # Kept, as zeros, so that the export is a stock GPT-2 that needs no code of ours.
        nn.init.zeros_(table.weight).requires_grad_(False)
    return network


def fit_to_vocabulary(network: nn.Module, tokenizer: Any) -> None:
    """Size a network that came with no tokenizer to the one that its data built."""
    if not isinstance(network, PreTrainedModel):
        rows = [m.num_embeddings for m in network.modules() if isinstance(m, nn.Embedding)]
        if rows and max(rows) < len(tokenizer):
            raise RelitError(f"the data has {len(tokenizer):,} tokens, the model {max(rows):,}")
        return
    if network.name_or_path:
        log.warning(f"{network.name_or_path} has no tokenizer, so its embeddings get new meanings")
    log.info(f"the model takes the data's vocabulary of {len(tokenizer):,} tokens")
    network.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        setattr(network.config, name, getattr(tokenizer, name))
    # As a restart would make it, so that both export the same bytes.
    network.generation_config = GenerationConfig.from_model_config(network.config)
