"""The name that a user probably meant."""

import difflib
import sys
from collections.abc import Iterable

# Where the classes for each option are. They are looked up, not imported, as a parser has run.
_CLASSES = {
    "model": ("relit.lit_modules",),
    "data": ("relit.datamodules",),
    "callbacks": ("relit.callbacks", "lightning.pytorch.callbacks"),
    "logger": ("lightning.pytorch.loggers",),
    "strategy": ("relit.strategies", "lightning.pytorch.strategies"),
    "profiler": ("lightning.pytorch.profilers",),
    "optimizer": ("torch.optim",),
    "metrics": ("relit.metrics",),
}


def nearest(given: str, known: Iterable[str]) -> str | None:
    """The most similar of the known names, whatever their case, unless none is similar."""
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(given.lower(), by_lower_case, n=1)
    return by_lower_case[close[0]] if close else None


def did_you_mean(given: str, known: Iterable[str], otherwise: str = "") -> str:
    """The end of a message about an unknown name."""
    return f" (did you mean {meant}?)" if (meant := nearest(given, known)) else otherwise


def classes_for(option: str) -> list[str]:
    """The short class names that an option such as `trainer.callbacks` takes."""
    part = next((one for one in reversed(option.split(".")) if one in _CLASSES), "")
    packages = map(sys.modules.get, _CLASSES.get(part, ()))
    names = [name for package in packages for name in getattr(package, "__all__", ())]
    ending = "Module" if part in ("model", "data") else ""
    return [name for name in names if name[0].isupper() and name.endswith(ending)]
