"""Environment variables and `~` in the options that name a folder to write to."""

import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from relit.run.directory import refuse_placeholders


def expanded(folder: str | os.PathLike[str]) -> str:
    """YAML expands nothing, so every task of an array would share one folder of that very name."""
    text = os.path.expandvars(folder)
    refuse_placeholders(text)
    return str(Path(text).expanduser()) if text.startswith("~") else text


def expand_folders(options: Any) -> None:
    """Expand, in place and at any depth, each option such as `cache_dir` or `dirpath`."""
    if isinstance(options, list):
        for item in options:
            expand_folders(item)
    elif isinstance(options, Namespace):
        for name, value in vars(options).items():
            if name.endswith(("_dir", "dirpath")) and isinstance(value, str | Path):
                vars(options)[name] = expanded(value)
            else:
                expand_folders(value)
