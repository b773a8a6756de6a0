"""The labels of a fine-tuning task. A label is text, spelt as in the data."""

import math
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from relit.runtime.errors import RelitError

# Under `Any`, or with `str` later, the parser would read a config's quoted 'no' or '01' again.
GivenLabel = str | int | float | bool


@dataclass(frozen=True)
class LabelSet:
    """Stored in a network's config as `label_set`.

    Attributes:
        classes: In the order of a classifier's outputs; None for scores.
        words: What a text decoder writes for a class, where that is not its name.
        numeric: The data gave numbers, not text, so predictions are written as numbers.
    """

    classes: list[str] | None
    words: dict[str, str]
    numeric: bool

    def stored(self) -> dict[str, Any]:
        return asdict(self)

    def target(self, label: str) -> float:
        """What a classifier should output: the class's index, or the score."""
        if self.classes is None:
            if (score := as_number(label)) is None:
                raise RelitError(f"the label {label!r:.60} is not a number, as a score must be")
            return score
        if label not in self._indices:
            shown = ", ".join(self.classes[:10]) + (", ..." if self.classes[10:] else "")
            raise RelitError(
                f"the label {label!r:.60} is none of the classes ({shown}); "
                "list them all in `classes` (in YAML, quote the likes of 'no' and '007'), "
                "or give unlabelled data as `predict`"
            )
        return self._indices[label]

    def word(self, label: str) -> str:
        return self.words.get(label, label)

    def raw(self, label: str) -> Any:
        """As the data gave it."""
        number = as_number(label) if self.numeric or self.classes is None else None
        return label if number is None else int(label) if is_whole(label) else number

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.classes or ())}


def as_label(value: Any) -> str:
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, Real) and math.isfinite(value):
        # pandas turns a column of 0 and 1 into floats when a cell is missing.
        return str(int(float(value))) if float(value).is_integer() else repr(float(value))
    if not (isinstance(value, str) and value.strip()):
        raise RelitError(f"a label must be text or a finite number, not {value!r:.60}")
    return value.strip()


def as_number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def is_whole(label: str) -> bool:
    return re.fullmatch(r"-?\d+", label) is not None


def in_order(labels: Iterable[str]) -> list[str]:
    """Numbers by value, then the rest by spelling."""
    return sorted(set(labels), key=lambda x: ((n := as_number(x)) is None, n or 0, x))
