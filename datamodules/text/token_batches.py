"""Rows of token ids as a causal model's batch, padded by relit or by the user's collator."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from relit.runtime.errors import RelitError
from relit.tasks.pairs import IGNORED
from relit.tasks.targets import check_positions, labelled

from ..pipeline.padding import padded


def token_batch(
    rows: list[Sequence[int]],
    masks: list[Any],
    collator: Callable[[list[Any]], Any] | None,
) -> dict[str, Any]:
    """`masks` say which tokens of each row may be targets; None stands for all."""
    lengths = [len(row) for row in rows]
    real = padded([[1] * length for length in lengths], 0)
    batch: dict[str, Any] = {"attention_mask": real, "lengths": lengths}
    if any(mask is not None for mask in masks):
        filled = [[True] * n if m is None else m for m, n in zip(masks, lengths, strict=True)]
        batch["is_target"] = padded(filled, 0).bool().numpy()
    if collator is None:
        return {"input_ids": padded(rows, 0)} | batch

    collated = collator([{"input_ids": list(row)} for row in rows])
    for positions, length in zip(collated.get("position_ids", ()), lengths, strict=False):
        check_positions(positions if len(collated["input_ids"]) < len(rows) else positions[:length])
    ids, width = collated["input_ids"], real.shape[1]
    own_mask = collated.get("attention_mask", real)[:, :width].long()
    if len(ids) != len(rows) or ids.shape[1] < width or not torch.equal(own_mask, real):
        raise RelitError("the collator must keep each length, and pad on the right")
    ids = ids[:, :width]
    if "labels" in collated:
        labels, is_real = np.asarray(collated["labels"])[:, :width], real.bool().numpy()
        if (pad_id := _id_masked_as_padding(collator)) is not None:
            labels = np.where((labels == IGNORED) & (ids.numpy() == pad_id), pad_id, labels)
        batch["is_target"] = batch.get("is_target", is_real) & labelled(
            ids.numpy(), labels, is_real
        )
    return {"input_ids": ids} | batch


def _id_masked_as_padding(collator: Any) -> int | None:
    """transformers' stock collator finds padding by its id, which is often the end token's too."""
    is_stock = type(collator).__name__ == "DataCollatorForLanguageModeling"
    return collator.tokenizer.pad_token_id if is_stock else None
