"""The batches that DataModules hand to modules. At run time they are plain dicts."""

from typing import Any, NotRequired, TypedDict

import numpy as np
from torch import Tensor


class Batch(TypedDict):
    """What relit's loader adds to every task's batch. A foreign loader may leave it all out."""

    # Each example's position in its split.
    index: NotRequired[list[int]]
    # Training only, by loss term: this batch's counts, and this rank's over the optimiser step.
    counts: NotRequired[dict[str, int]]
    step_counts: NotRequired[dict[str, int]]
    # A stand-in that keeps a rank with no examples in step with the others. It counts for nothing.
    filler: NotRequired[bool]


class QABatch(Batch):
    input_ids: Tensor  # [windows, length], padded on the right
    attention_mask: NotRequired[Tensor]  # [windows, length]
    token_type_ids: NotRequired[Tensor]  # [windows, length]
    lengths: NotRequired[list[int]]  # On the host, so that unpadding needs no device sync.
    start_positions: NotRequired[Tensor]  # [windows]
    end_positions: NotRequired[Tensor]  # [windows]
    # Outside training, per window:
    id: NotRequired[list[str]]
    context: NotRequired[list[str]]
    references: NotRequired[list[list[str]]]
    offsets: NotRequired[list[np.ndarray]]  # [tokens, 2] characters; -1 outside the context
    null_index: NotRequired[list[int]]


class CausalLMBatch(Batch):
    input_ids: Tensor  # [windows, length], padded on the right
    attention_mask: NotRequired[Tensor]  # [windows, length]
    labels: NotRequired[Tensor]  # [windows, length], unshifted; from a foreign loader only
    is_target: NotRequired[np.ndarray]  # [windows, length]; false where a label would be -100
    lengths: NotRequired[list[int]]
    extended: NotRequired[list[int]]  # Tokens from this index on are targets, but never the first.
    # Outside training:
    kinds: NotRequired[Tensor]  # [targets]; from 1 they count through `kind_names`
    kind_names: NotRequired[tuple[str, ...]]
    prompt_lengths: NotRequired[list[int]]  # 0 for a window that is not continued
    names: NotRequired[list[str | None]]
    # In chat, for a row that is to be answered: the prompt's `ids`, `messages` and `reference`.
    questions: NotRequired[list[dict[str, Any] | None]]
    seed: NotRequired[int]  # With a row's index, decides its sampling.


class Seq2SeqBatch(Batch):
    # Padded on the right. For a decoder-only model, a row is the prompt and then the target.
    input_ids: NotRequired[Tensor]  # [pairs, length]; absent in prediction
    attention_mask: NotRequired[Tensor]  # [pairs, length]
    labels: NotRequired[Tensor]  # [pairs, length], unshifted; -100 for padding and prompts
    lengths: NotRequired[list[int]]
    target_lengths: NotRequired[list[int]]
    # Outside training, per pair:
    prompts: NotRequired[list[np.ndarray]]  # [tokens]
    source: NotRequired[list[str]]
    references: NotRequired[list[list[str]]]
    source_truncated: NotRequired[list[bool]]
    target_truncated: NotRequired[list[bool]]
    seed: NotRequired[list[int]]


class PixelBatch(Batch):
    inputs: Any  # A `PatchBatch`: patches, masks and text targets, with no padding.
    labels: NotRequired[Tensor]  # [examples] class indices or scores, for a classifier
    true_labels: NotRequired[list[str]]  # As in the data. Only metrics read them.
    record_ids: NotRequired[list[str | None]]  # Outside training; each is JSON.
    # What drawing the batch lost, for the DataModule to add up outside the workers.
    shortfalls: NotRequired[dict[str, dict[str, int]]]
