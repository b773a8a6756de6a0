"""The points of a sweep, from what was typed after `--grid` and `--seeds`."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from relit.runtime.credentials import without_credentials
from relit.runtime.errors import RelitError

_LONGEST_VALUE, _LONGEST_NAME = 40, 160
_QUOTED = r"""'[^']*'|"(?:[^"\\]|\\.)*\""""
# A quote opens a string only where a value starts, so that an apostrophe is an ordinary letter.
_PIECE = re.compile(rf"(?<![^\s,\[{{:])(?:{_QUOTED})|.", re.DOTALL)


@dataclass(frozen=True)
class Axis:
    key: str
    values: list[str]

    @classmethod
    def parse(cls, text: str) -> "Axis":
        """Commas part the values, except within brackets, braces or quotes."""
        key, _, listed = text.partition("=")
        if not re.fullmatch(r"\w[\w.+-]*", key) or not listed:
            raise RelitError(f"--grid takes OPTION=A,B, as in model.lr=1e-5,3e-5, and not {text!r}")
        values, depth = [""], 0
        for piece in _PIECE.findall(listed):
            depth += (piece in ("[", "{")) - (piece in ("]", "}"))
            if piece == "," and depth == 0:
                values.append("")
            else:
                values[-1] += piece
        if depth:
            raise RelitError(f"--grid {text}: a bracket has no partner; put that value in quotes")
        values = [value.strip() for value in values]
        if not all(values):
            raise RelitError(f"--grid {text}: a value is missing; write '' for an empty text")
        return cls(key, [v[1:-1] if re.fullmatch(_QUOTED, v) else v for v in values])


@dataclass(frozen=True)
class Setting:
    """One value from each axis, as typed, and the options of `relit fit` that this gives."""

    values: dict[str, str]
    arguments: list[str]

    def __str__(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.values.items())

    @property
    def folder(self) -> str:
        """A name that is safe in a shell and in SLURM's patterns. Two settings may share it."""
        parts = []
        for key, value in without_credentials(self.values).items():  # Loggers receive the name.
            short = Path(value).stem if key == "config" else value
            safe = re.sub(r"[^A-Za-z0-9.+-]+", "_", short)[-_LONGEST_VALUE:].strip("_")
            parts.append(f"{_plain_key(key)}={safe}")
        return ",".join(parts)[:_LONGEST_NAME]


def settings(arguments: Sequence[str | Axis]) -> list[Setting]:
    """Every combination. A grid of configs keeps its place, and any other overrides the rest."""
    axes = [one for one in arguments if isinstance(one, Axis)]
    keys = [_plain_key(axis.key) for axis in axes]
    if twice := next((key for key in keys if keys.count(key) > 1), None):
        raise RelitError(f"--grid {twice} is given twice; list all its values in one")
    ordered = sorted(arguments, key=lambda one: isinstance(one, Axis) and one.key != "config")
    found = []
    for chosen in itertools.product(*(axis.values for axis in axes)):
        values = {axis.key: value for axis, value in zip(axes, chosen, strict=True)}
        options = [
            one if isinstance(one, str) else f"--{one.key}={values[one.key]}" for one in ordered
        ]
        found.append(Setting(values, options))
    return found


def parse_seeds(text: str) -> list[int]:
    """A count, which stands for the seeds from 0, or a list such as 13,42 or 42,."""
    parts = [part.strip() for part in text.removesuffix(",").split(",")]
    numbers = [int(part) for part in parts if part.isdecimal() and int(part) < 2**32]
    seeds = numbers if "," in text or not numbers else list(range(numbers[0]))
    if not seeds or len(set(numbers)) < len(parts):
        raise RelitError(
            f"--seeds takes a count such as 3, or different seeds such as 13,42, and not {text!r}"
        )
    return seeds


def _plain_key(key: str) -> str:
    return key.replace(".init_args.", ".")
