"""Which tokens of a causal model's rows are targets, from relit's fields or transformers'."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from relit.runtime.errors import RelitError
from relit.tasks.pairs import IGNORED


def lengths_and_targets(batch: Mapping[str, Any]) -> tuple[list[int], np.ndarray]:
    """Each row's number of real tokens, and on the host [rows, length], true at its targets."""
    ids = batch["input_ids"]
    columns = np.arange(ids.shape[1])
    lengths = batch["lengths"] if "lengths" in batch else _right_padded_lengths(batch)
    # Nothing predicts a row's first token.
    is_target = (columns > 0) & (columns < np.array(lengths)[:, None])
    if "extended" in batch:
        is_target &= columns >= np.array(batch["extended"])[:, None]
    if "position_ids" in batch:
        for row, length in zip(_on_host(batch["position_ids"]), lengths, strict=False):
            check_positions(row[:length])
    if "is_target" in batch:
        is_target &= batch["is_target"]
    elif "labels" in batch:
        is_target &= labelled(_on_host(ids), _on_host(batch["labels"]), is_target)
    return lengths, is_target


def labelled(ids: np.ndarray, labels: np.ndarray, checked: np.ndarray | bool = True) -> np.ndarray:
    """True where `labels` make a token a target. Where `checked`, they must fit the `ids`."""
    if labels.shape != ids.shape or ((labels != ids) & (labels != IGNORED) & checked).any():
        raise RelitError(
            "labels must be the input_ids, unshifted, with -100 for each token that is no target"
        )
    return labels != IGNORED


def check_positions(positions: Any) -> None:
    if not np.array_equal(positions, np.arange(len(positions))):
        raise RelitError(
            "position_ids must count from 0 through a whole row; give each sequence a row of its "
            "own, and relit packs them so that none attends to another"
        )


def _right_padded_lengths(batch: Mapping[str, Any]) -> list[int]:
    rows, width = batch["input_ids"].shape
    if "attention_mask" not in batch:
        return [width] * rows
    real = _on_host(batch["attention_mask"]) != 0
    if (real[:, 1:] & ~real[:, :-1]).any():
        raise RelitError("batches must be padded on the right")
    return real.sum(axis=1).tolist()


def _on_host(values: Any) -> np.ndarray:
    return torch.as_tensor(values).cpu().numpy()
