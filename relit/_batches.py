"""The batches that DataModules hand to modules. At run time they are plain dicts."""

from typing import NotRequired, TypedDict

import numpy as np
from torch import Tensor


class Batch(TypedDict):
    """What relit's loader adds to every task's batch. A foreign loader may leave it all out."""

    # Each example's position in its split.
    index: NotRequired[list[int]]
    # Training only: this rank's counts over the whole optimiser step, by loss component.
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
