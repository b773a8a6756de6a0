"""Matrix products that skip zeros.

After a trained ReLU, as in T5, about 19 of 20 activations are zero, and so are their gradients.
That concerns four of the six products that train a feed-forward block.
"""

import numpy as np
import torch
from torch import Tensor, nn

# Above this share of other values, the dense product is as quick.
_MAX_DENSITY = 0.1
_SAMPLES = 256
# With fewer rows, laying out the other factor costs more than is saved.
_MIN_ROWS = 128
# One thread looks for the zeros, while all of them would share the dense product.
_MIN_COLUMNS_PER_THREAD = 256


def nonzero_places(matrix: Tensor, columns: int) -> np.ndarray | None:
    """Where in its memory a matrix is not zero, if a product with so many columns gains by that."""
    if len(matrix) < _MIN_ROWS or columns < _MIN_COLUMNS_PER_THREAD * torch.get_num_threads():
        return None
    stored = matrix if matrix.is_contiguous() else matrix.T
    if not stored.is_contiguous():
        return None
    values = stored.view(-1)
    # A sample turns most matrices away. Its odd step comes by many columns.
    for part in (values[:: len(values) // _SAMPLES | 1], values):
        # NumPy gets a copy: what it has seen cannot be resized, as FSDP does with weights.
        is_nonzero = part.bool().numpy()
        if np.count_nonzero(is_nonzero) > _MAX_DENSITY * len(is_nonzero):
            return None
    return np.flatnonzero(is_nonzero)


def product(matrix: Tensor, places: np.ndarray, other: Tensor) -> Tensor:
    """`matrix @ other`, without gradients, from the matrix's `nonzero_places`."""
    stored = matrix if matrix.is_contiguous() else matrix.T
    rows = places // stored.shape[1]
    columns = places - rows * stored.shape[1]
    if stored is not matrix:
        # Short integers get a radix sort.
        order = columns.astype(np.min_scalar_type(len(matrix))).argsort(kind="stable")
        rows, columns, places = columns[order], rows[order], places[order]
    # Each row of the result is a weighted sum of a few rows of `other`.
    return nn.functional.embedding_bag(
        torch.from_numpy(columns),
        other.detach(),
        torch.from_numpy(rows.searchsorted(np.arange(len(matrix)))),
        mode="sum",
        per_sample_weights=stored.detach().view(-1).index_select(0, torch.from_numpy(places)),
    )
