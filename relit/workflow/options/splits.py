"""`val` and `val_fraction` are two ways to give one thing, so the later overrides the earlier."""

from argparse import Action
from pkgutil import resolve_name
from typing import Any

from relit.datamodules import BaseDataModule
from relit.runtime.log import log

# Each option has a rival, which this value turns off.
_RIVALS = {
    "val": ("val_fraction", 0.0),
    "test": ("test_fraction", 0.0),
    "val_fraction": ("val", None),
    "test_fraction": ("test", None),
}


class _Overriding(Action):
    def __call__(self, parser: Any, config: Any, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        before = _given(config)
        super().__call__(parser, config, *args, **kwargs)
        after = _given(config)
        changed = {name for name in after if after[name] != before.get(name)}
        # Where one file gives both, neither is the later, and the DataModule refuses.
        for name in sorted(changed):
            rival, nothing = _RIVALS[name]
            if rival in after and rival not in changed and _is_relits(config["data.class_path"]):
                log.info(f"data.{name} takes the place of the earlier data.{rival}")
                config[f"data.init_args.{rival}"] = nothing


def let_later_splits_win(parser: Any) -> None:
    """Every spelling of a data option passes through the action of `--config` or of `--data`."""
    for action in parser._actions:
        if action.dest in ("config", "data"):
            action.__class__ = type(type(action).__name__, (_Overriding, type(action)), {})


def _is_relits(class_path: str) -> bool:
    """Another DataModule may mean something else by these names."""
    kind = resolve_name(class_path)
    return isinstance(kind, type) and issubclass(kind, BaseDataModule)


def _given(config: Any) -> dict[str, str]:
    values = {name: config.get(f"data.init_args.{name}") for name in _RIVALS}
    return {name: repr(value) for name, value in values.items() if value}
