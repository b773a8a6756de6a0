"""Batches of patches, for screenshots and photos alike."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from relit.models.pixel import PatchBatch, PatchConfig
from relit.patches import to_flattened_patches, unpatchify


def collate_patches(
    examples: list[dict[str, Any]],
    config: PatchConfig,
    collator: Callable[[list[Any]], Any] | None,
) -> PatchBatch:
    """Each example has its attended `patches`, a `patch_mask` over all of them, and `tokens`."""
    if collator is None:
        batch = PatchBatch.collate(
            *(
                [example[name] for example in examples]
                for name in ("patches", "patch_mask", "tokens")
            )
        )
    else:
        batch = PatchBatch.from_padded(collator([_padded(e, config) for e in examples]), True)
    if batch.num_examples == len(examples):
        batch.unscored = np.array([example.get("unscored", 0) for example in examples])
    return batch


def _padded(example: dict[str, Any], config: PatchConfig) -> dict[str, torch.Tensor]:
    """The form that a user's collator is given, and gives back with a batch dimension."""
    image = unpatchify(example["patches"], config.grid, config.patch_size)
    return {
        "flattened_patches": to_flattened_patches(image, config.patch_size)[0],
        "attention_mask": (torch.arange(config.num_patches) < len(example["patches"])).long(),
        "patch_mask": torch.from_numpy(np.array(example["patch_mask"], bool)),
        "labels": torch.tensor(example["tokens"], dtype=torch.long),
    }
