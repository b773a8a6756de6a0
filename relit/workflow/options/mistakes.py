"""The option that a user probably meant."""

import difflib
import inspect
import re
from types import ModuleType
from typing import Any

from lightning import LightningDataModule, LightningModule, Trainer

from relit import datamodules, lit_modules
from relit.commands.suggestions import nearest

_UNKNOWN = re.compile(
    r"(?:Group '(?P<group>[\w.]+)' does not accept option|Subcommand '\w+' does not accept option"
    r"|Option) '(?P<key>[^']+)'(?: is not accepted)?|unrecognized arguments: --(?P<flag>[^=\s]+).*"
)
# Hugging Face's Trainer has these names, which are too far from relit's to be guessed.
_SYNONYMS = {
    "learning_rate": "lr",
    "epochs": "max_epochs",
    "num_train_epochs": "max_epochs",
    "per_device_train_batch_size": "batch_size",
    "per_device_eval_batch_size": "eval_batch_size",
    "gradient_accumulation_steps": "accumulate_grad_batches",
    "gradient_checkpointing": "activation_checkpointing",
    "max_grad_norm": "gradient_clip_val",
    "model_name_or_path": "pretrained",
    "output_dir": "default_root_dir",
}


def with_nearest_option(message: str, parser: Any) -> str:
    """Reword jsonargparse's three ways to say that `parser` has no such option."""
    if not (found := _UNKNOWN.fullmatch(message)):
        return message
    given = ".".join(filter(None, found.groups()))
    own = [action.dest for action in parser._actions if not action.dest.endswith("help")]
    meant = _meant(given, own)
    return f"there is no option {given}" + (f" (did you mean {meant}?)" if meant else "")


def task_classes(package: ModuleType) -> dict[str, type]:
    """The modules or DataModules that a config can name. It imports them all."""
    exported = {name: getattr(package, name) for name in package.__all__}
    return {
        name: kind
        for name, kind in exported.items()
        if isinstance(kind, type) and issubclass(kind, LightningModule | LightningDataModule)
        if not name.startswith(("Base", "Task"))
    }


def _meant(given: str, own: list[str]) -> str | None:
    """An option of this class or command, or else one that belongs in another section."""
    frame = difflib.get_close_matches(given.partition(".")[0], ["class_path", "init_args"], 1, 0.85)
    if frame:
        return frame[0]
    section, _, name = given.rpartition(".")
    name = _SYNONYMS.get(name, name)
    here = {key.rpartition(".")[2]: key for key in own if key.rpartition(".")[0] == section}
    if name in here:
        return here[name]
    # Another task's option is no help to a class that lacks it.
    elsewhere = {
        option: f"{place}.{option}"
        for place, options in _sections().items()
        if len(options & here.keys()) < len(here) / 2 or not here
        for option in options
    }
    if name in elsewhere:
        return elsewhere[name]
    if close := nearest(name, here):
        return here[close]
    if section:  # The section's own name may be mistyped.
        return nearest(given, [*own, *elsewhere.values()])
    is_command = any(key.startswith("trainer.") for key in own)
    return nearest(name, ["trainer", *elsewhere.values()]) if is_command else None


def _sections() -> dict[str, set[str]]:
    classes = {
        "model": task_classes(lit_modules).values(),
        "data": task_classes(datamodules).values(),
        "trainer": [Trainer],
    }
    return {
        place: {name for kind in kinds for name in inspect.signature(kind).parameters}
        for place, kinds in classes.items()
    }
