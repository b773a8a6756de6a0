"""Saving resume checkpoints, at once or in the background, and what has to wait for each."""

from collections.abc import Callable
from pathlib import Path

from lightning import Trainer

from relit.run import checkpoints
from relit.run.store.background import Background
from relit.runtime.errors import RelitError
from relit.runtime.log import log

from .checkpoint_files import AtomicCheckpointIO


class Saves:
    """All but `close` runs on all ranks."""

    def __init__(self, trainer: Trainer, folder: Path) -> None:
        self._trainer, self._folder = trainer, folder
        self._background = Background(trainer.world_size // trainer.num_nodes)
        self._afterwards: Callable[[], None] | None = None

    def save(self, afterwards: Callable[[], None], in_background: bool) -> Path:
        """`afterwards` is called once the checkpoint exists, and never from another thread."""
        trainer = self._trainer
        path = checkpoints.resume_path(self._folder, trainer.global_step)
        # A user's own plugin would not know what to do with it.
        is_store = isinstance(trainer.strategy.checkpoint_io, AtomicCheckpointIO)
        background = self._background if in_background and is_store else None
        trainer.save_checkpoint(path, weights_only=False, storage_options=background)
        self._afterwards = afterwards
        if self._background.pending is None:
            self.finish()
        return path

    def finish_if_written(self, smallest: Callable[[int], int]) -> None:
        """`smallest` gives the least of all ranks' values."""
        if (save := self._background.pending) is not None:
            is_written = self._background.is_written
            if smallest(is_written) if save.is_collective else is_written:
                self.finish()

    def finish(self) -> None:
        """Wait for a pending save. If it has failed, this raises."""
        afterwards, self._afterwards = self._afterwards, None
        self._background.finish()
        if afterwards is not None:
            afterwards()

    def close(self, may_wait: bool) -> None:
        """A save is still pending only if the run has failed. The other ranks may then be gone."""
        try:
            if may_wait and (save := self._background.pending) and not save.is_collective:
                self.finish()
        except (OSError, RelitError) as error:  # It must not hide the first failure.
            log.warning(str(error))
        finally:
            self._background.close()
