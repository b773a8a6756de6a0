"""Examples as the model will see them, as lines for a terminal."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from relit.datamodules.core.survey import first_examples
from relit.datamodules.pipeline.cache import default_folder
from relit.datamodules.preview import Preview
from relit.runtime import atomic
from relit.runtime.seeds import digest

_LONGEST_TEXT = 600
_VALUES_SHOWN = 12
# The loader adds these to a task's batch.
_ADDED_BY_LOADER = ("index", "filler", "counts", "step_counts", "lengths", "attention_mask")


def example_lines(data: Any, split: str, limit: int) -> Iterator[str]:
    shown = first_examples(data, split, limit)
    if isinstance(shown, Image.Image):
        # The run directory is left as it is, and the picture must outlive the command.
        path = default_folder() / "previews" / f"{split}-{digest(shown.tobytes())}.png"
        with atomic.replacing(path) as partial:
            shown.save(partial, "PNG")
        yield f"examples are drawn in {path}"
    elif isinstance(shown, Preview):
        for number, row in enumerate(shown[:limit], 1):
            yield f"example {number}"
            yield from (f"  {name}: {_shortened(text)}" for name, text in row.items())
    elif isinstance(shown, Mapping) and "input_ids" in shown and "lengths" in shown:
        yield from _own_examples(shown, data._tokenizer, limit)
    else:
        yield f"first batch: {printable(shown)}"


def _own_examples(batch: Mapping[str, Any], tokenizer: Any, limit: int) -> Iterator[str]:
    """A batch of a task that has no `preview_batch`."""
    width = batch["input_ids"].shape[1]
    for row, length in enumerate(batch["lengths"][:limit]):
        yield f"example {row + 1}"
        for name, values in batch.items():
            is_per_example = hasattr(values, "__len__") and len(values) == len(batch["lengths"])
            if name not in _ADDED_BY_LOADER and is_per_example and not isinstance(values, Mapping):
                value = values[row]
                if isinstance(value, torch.Tensor):
                    value = (value[:length] if value.shape == (width,) else value).tolist()
                if name == "input_ids" and tokenizer is not None:
                    value = tokenizer.decode(value)
                yield f"  {name}: {_shortened(value)}"


def printable(value: Any) -> str:
    """One line with no control characters, and with large tensors as their shapes."""
    if isinstance(value, str):
        return "".join(c if c.isprintable() else repr(c)[1:-1] for c in value)
    if isinstance(value, torch.Tensor | np.ndarray):
        size = int(np.prod(value.shape))
        return (
            str(value.tolist()) if size <= _VALUES_SHOWN else f"{value.dtype} {list(value.shape)}"
        )
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {printable(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        more = ["..."] if len(value) > _VALUES_SHOWN else []
        return "[" + ", ".join([*map(printable, value[:_VALUES_SHOWN]), *more]) + "]"
    return _shortened(repr(value))


def _shortened(value: Any) -> str:
    """Both ends stay, since that is where special tokens and cuts show."""
    text, half = str(value), _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]} [...] {text[-half:]}"
