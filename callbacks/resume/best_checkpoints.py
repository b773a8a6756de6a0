"""Keeping `ModelCheckpoint`'s best right: in its direction, after a move and after a kill."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lightning import Trainer

from relit.metrics.directions import best_mode
from relit.runtime.errors import RelitError
from relit.runtime.log import log
from relit.tasks.handshake import AveragesLosses

from . import lightning_state

_PATH_KEYS = ("best_model_path", "kth_best_model_path", "last_model_path")


def refuse_wrong_modes(trainer: Trainer) -> None:
    """Lightning's default is min, with which a score's worst epoch would pass for its best."""
    if not isinstance(trainer.lightning_module, AveragesLosses):  # Its names could mean anything.
        return
    for callback in lightning_state.callbacks(trainer):
        monitor, mode = getattr(callback, "monitor", None), getattr(callback, "mode", None)
        right = best_mode(monitor) if isinstance(monitor, str) else None
        if right is not None and mode in ("min", "max") and mode != right:
            better = "higher" if right == "max" else "lower"
            raise RelitError(
                f"{type(callback).__name__} monitors {monitor} with mode {mode}, but {better} is "
                f"better; set its mode to {right}"
            )


def _named_files(states: Iterable[Mapping[str, Any]]) -> set[str]:
    """The files that callbacks with these states rely on."""
    paths = (
        path
        for state in states
        for path in (state.get("best_model_path"), *state.get("best_k_models", ()))
    )
    return {str(path) for path in paths if path}


def follow_move(trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, str]:
    """Point a run's own checkpoint at the present folders, or Lightning forgets its best scores.

    Returns:
        The present folder for each recorded one.
    """
    folders = {}
    for saver in lightning_state.savers(trainer):
        state = checkpoint["callbacks"].get(saver.state_key)
        if state is None:
            _warn_of_forgotten_scores(saver.monitor, checkpoint)
            continue
        folders[str(state["dirpath"])] = state["dirpath"] = str(saver.dirpath)
        for key in _PATH_KEYS:
            state[key] = _moved(state[key], folders)
        scores = state["best_k_models"].items()
        state["best_k_models"] = {_moved(path, folders): score for path, score in scores}
    return folders


def _warn_of_forgotten_scores(monitor: str | None, checkpoint: dict[str, Any]) -> None:
    """Lightning finds a callback's state by its options, so a corrected `mode` finds none."""
    states = checkpoint["callbacks"].values()
    if monitor and any(s.get("monitor") == monitor and s.get("best_model_path") for s in states):
        log.warning(
            f"the ModelCheckpoint for {monitor} has another mode or interval than before, so its "
            f"best is chosen from step {checkpoint['global_step']:,} on"
        )


def _moved(path: str, folders: Mapping[str, str]) -> str:
    for old, new in folders.items():
        if old != new and Path(path).is_relative_to(old):
            moved = Path(new, Path(path).relative_to(old))
            # A changed `dirpath` leaves the files where they were.
            return path if Path(path).exists() and not moved.exists() else str(moved)
    return path


class SupersededFiles:
    """Delays deleting a best checkpoint until a resume checkpoint names its successor."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._needed: set[str] = set()
        self._waiting: list[str] = []

    def remove(self, original: Any, path: str | Path) -> None:
        if str(path) in self._needed:
            self._waiting.append(str(path))
        else:
            original(path)

    def state(self) -> list[str]:
        """A kill can come between a save and `release`, so the next start repeats it."""
        return self._waiting[:]

    def restore(self, waiting: list[str], folders: Mapping[str, str]) -> None:
        moved = (_moved(path, folders) for path in waiting)
        # The original of a copied run keeps its files.
        self._waiting = [
            path for path in moved if any(map(Path(path).is_relative_to, folders.values()))
        ]

    def hold(self) -> set[str]:
        """Keep the files that the callbacks name now, beside those kept so far, and return them."""
        self._needed |= (named := self._named_now())
        return named

    def release(self, named: set[str]) -> None:
        """Call when the newest resume checkpoint is the one for which `hold` returned `named`."""
        waiting = set(self._waiting) - self._named_now()
        self._needed, self._waiting = named, sorted(waiting & named)
        for path in waiting - named:
            self._trainer.strategy.remove_checkpoint(path)

    def _named_now(self) -> set[str]:
        return _named_files(saver.state_dict() for saver in lightning_state.savers(self._trainer))
