"""Help as a line or two for each option.

jsonargparse's own lists every loaded subclass of an option's type, which for a network is hundreds.
"""

import inspect
import re
import shutil
import textwrap
from argparse import SUPPRESS, Action
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from jsonargparse._required import iter_required_keys

from relit import datamodules, lit_modules

from .mistakes import task_classes

_WIDTH, _INDENT = 100, 30
_PACKAGES = {"model": lit_modules, "data": datamodules}
_FIRST = (
    *("config", "model", "data", "pretrained", "lr", "weight_decay"),
    *("train", "val", "test", "predict", "val_fraction", "test_fraction", "columns", "batch_size"),
    *("default_root_dir", "max_epochs", "max_steps", "accumulate_grad_batches", "precision"),
    *("gradient_clip_val", "val_check_interval", "callbacks", "logger", "accelerator", "devices"),
)
_SHARED = inspect.signature(datamodules.BaseDataModule).parameters.keys() - {"tokenizer"}
# Lightning's words on these would mislead, as relit has other defaults.
_REWORDED = {
    "ckpt_path": "A checkpoint to use in place of the run's own weights, or for fit to start from.",
    "trainer.default_root_dir": "The run directory.",
    "trainer.logger": "Loggers to use beside metrics.csv, or false for no logging.",
    "trainer.enable_checkpointing": "Keep Lightning's own checkpoints beside relit's.",
    "trainer.enable_model_summary": "Print Lightning's table of the module's parts.",
}
_EPILOGUE = """
A value follows its option, as in --trainer.max_epochs=3; the defaults are shown above.
--model.help QAModule lists a class's options, as do --data.help and --trainer.callbacks.help."""


def short_help(parser: Any) -> str:
    """The help of a command, or of the class that an option such as `--model.help` names."""
    asked = re.match(r"Help for --(.+)\.help=(.+)", parser.description or "")
    if asked and asked[1] in _PACKAGES and asked[2].startswith("lightning.Lightning"):
        lines = [f"--{asked[1]}.help NAME lists the options of one of these, or of your own class:"]
        return "\n".join([*lines, *_class_rows(asked[1]), ""])
    required = set(iter_required_keys(parser))
    if asked:
        lines = [asked[2]]
        for group in parser._action_groups:
            actions = sorted(group._group_actions, key=_rank)
            if rows := [row for one in actions for row in _option_rows(one, required)]:
                lines += ["", *textwrap.wrap(f"{group.title}.", _WIDTH), *rows]
        return "\n".join([*lines, ""])
    usage = f"usage: {parser.prog.replace(' [options]', '')} --config FILE [options]"
    rows = [
        row for one in sorted(parser._actions, key=_rank) for row in _option_rows(one, required)
    ]
    return "\n".join([usage, "", *rows, _EPILOGUE, ""])


def _rank(action: Action) -> tuple[int, int]:
    """What most runs set comes first, then a task's own options, and then those that all share."""
    section, _, name = action.dest.rpartition(".")
    is_shared = section == "trainer" or name in _SHARED
    if name in _FIRST:
        return int(section == "trainer") * 2, _FIRST.index(name)
    return 3 if is_shared else 1, 0


def _option_rows(action: Action, required: set[str]) -> Iterator[str]:
    is_group = type(action).__name__ == "_ActionConfigLoad"
    if action.help == SUPPRESS or action.dest.endswith(".help") or is_group:
        return
    name = next((one for one in action.option_strings if one.startswith("--")), action.dest)
    text = _REWORDED.get(action.dest) or _plain(action.help or "")
    if action.dest.rpartition(".")[0] == "trainer":  # Lightning's manual has the rest.
        text = re.split(r"(?<=\.)\s+(?=[A-Z])", text)[0]
    choices = [one for one in _choices(getattr(action, "_typehint", None)) if one]
    if action.dest in _PACKAGES:
        text = f"{', '.join(task_classes(_PACKAGES[action.dest]))}, or your own module.Class."
    elif any(one not in text for one in choices):
        text += (
            f" One of {', '.join(choices)}." if choices[1:] else f" It may also be {choices[0]}."
        )
    if action.dest in required:
        text += " Required."
    elif action.default not in (None, SUPPRESS):
        default = action.default
        name += f"={str(default).lower() if isinstance(default, bool) else default}"
    yield from _row(name, text)


def _class_rows(option: str) -> Iterator[str]:
    for name, kind in task_classes(_PACKAGES[option]).items():
        yield from _row(name, (inspect.getdoc(kind) or "").partition("\n")[0])


def _choices(hint: Any) -> list[str]:
    if get_origin(hint) is Literal:
        return [one for one in get_args(hint) if isinstance(one, str)]
    return [choice for member in get_args(hint) for choice in _choices(member)]


def _plain(text: str) -> str:
    """Lightning's docstrings are written for Sphinx, and repeat their defaults."""
    text = re.sub(r":\w+:`~?(?:[\w.]+\.)?([^`]+)`", r"\1", text)
    return re.sub(r"Default: ``[^`]*``\.?", "", text).replace("``", "").replace("%%", "%")


def _row(name: str, text: str) -> list[str]:
    # A narrower terminal wraps the lines itself, so that the help stays as short.
    width = max(_WIDTH, min(shutil.get_terminal_size().columns, 140))
    start = f"  {name}  ".ljust(_INDENT)
    indents: Any = {"initial_indent": start, "subsequent_indent": " " * _INDENT}
    return textwrap.wrap(" ".join(text.split()), width, **indents) or [start.rstrip()]
