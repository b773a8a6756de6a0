"""Building a decoder-only network, and finding the targets in its batches."""

from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, GenerationConfig, PretrainedConfig, PreTrainedModel

from relit._batches import CausalLMBatch
from relit._errors import RelitError
from relit._log import log
from relit.models.loading import build_network
from relit.models.packing_probe import probing


def build_decoder(source: str | PretrainedConfig) -> nn.Module:
    network: Any = build_network(AutoModelForCausalLM, source)
    config = network.config
    # GPT-NeoX says so too, and is causal all the same.
    if getattr(config, "is_decoder", True) is False and _looks_ahead(network):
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


def _looks_ahead(network: Any) -> bool:
    middle = network.config.vocab_size // 2
    with probing(network, network.device):
        first, other = (
            network(input_ids=torch.tensor([[middle, last]], device=network.device)).logits[0, 0]
            for last in (middle, middle - 1)
        )
    return not torch.equal(first, other)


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


def scored_spans(batch: CausalLMBatch) -> tuple[list[int], list[int]]:
    """For each row, its real tokens and the index of its first target."""
    if "lengths" in batch:
        return batch["lengths"], batch.get("extended", [0] * len(batch["lengths"]))
    # A foreign loader's batch, in transformers' terms.
    ids = batch["input_ids"]
    real = batch.get("attention_mask", torch.ones_like(ids)).bool()
    if (real[:, 1:] & ~real[:, :-1]).any():
        raise RelitError("CausalLMModule needs batches that are padded on the right")
    if "labels" not in batch:
        return real.sum(dim=1).tolist(), [int(at) for at in batch.get("extended", [0] * len(ids))]
    scored = real & (batch["labels"] != -100)  # [batch, length]
    first, count = scored.long().argmax(dim=1), scored.sum(dim=1)
    at = torch.arange(ids.shape[1], device=ids.device)
    unbroken = (at >= first[:, None]) & (at < (first + count)[:, None])
    if not (torch.equal(scored, unbroken) and torch.equal(batch["labels"][scored], ids[scored])):
        raise RelitError("labels must equal input_ids, unshifted, with -100 only at either end")
    return (first + count).clamp(min=1).tolist(), first.tolist()
