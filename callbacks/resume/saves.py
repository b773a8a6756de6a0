"""Saving resume checkpoints, at once or in the background, and what has to wait for each."""

import operator
from collections.abc import Callable
from pathlib import Path

from lightning import Trainer
from lightning.pytorch.strategies import Strategy

from relit.run import checkpoints
from relit.run.store.background import Background
from relit.runtime.errors import RelitError
from relit.runtime.log import log
from relit.strategies import ShardedStrategy

from .checkpoint_files import AtomicCheckpointIO

_PASSING_IT_ON = {
    kind.save_checkpoint for kind in (Trainer, Strategy, ShardedStrategy, AtomicCheckpointIO)
}


class Saves:
    """All but `close` runs on all ranks."""

    def __init__(self, trainer: Trainer, folder: Path) -> None:
        self._trainer, self._folder = trainer, folder
        self._background = Background(trainer.world_size // trainer.num_nodes)
        self._afterwards: tuple[Callable[[], None], Callable[[], None]] | None = None
        self._is_prepared = False

    def prepare(self) -> None:
        """Call it some time before the first save in the background, but after a step."""
        if not self._is_prepared and self._uses_store():
            self._is_prepared = True
            states = [list(optimizer.state.values()) for optimizer in self._trainer.optimizers]
            self._background.prepare([self._trainer.lightning_module.state_dict(), states])

    def save(
        self, record: Callable[[], None], prune: Callable[[], None], in_background: bool
    ) -> Path:
        """Both functions are called once the checkpoint exists, `prune` perhaps in a thread."""
        trainer = self._trainer
        path = checkpoints.resume_path(self._folder, trainer.global_step)
        background = self._background if in_background and self._uses_store() else None
        trainer.save_checkpoint(path, weights_only=False, storage_options=background)
        self._afterwards, self._is_prepared = (record, prune), True
        if self._background.pending is None:
            self.finish()
        return path

    def finish_if_written(self, smallest: Callable[[int], int]) -> None:
        """`smallest` gives the least of all ranks' values."""
        self._background.raise_if_chore_failed()
        if (save := self._background.pending) is not None:
            is_written = self._background.is_written
            if smallest(is_written) if save.is_collective else is_written:
                # Deleting a large file takes a while too.
                self._finish(self._background.do_meanwhile)

    def finish(self) -> None:
        """Wait for a pending save. If it has failed, this raises."""
        self._finish(operator.call)

    def close(self, may_wait: bool) -> None:
        """A save is still pending only if the run has failed. The other ranks may then be gone."""
        try:
            if may_wait and (save := self._background.pending) and not save.is_collective:
                self.finish()
        except (OSError, RelitError) as error:  # It must not hide the first failure.
            log.warning(str(error))
        finally:
            self._background.close()

    def _finish(self, call: Callable[[Callable[[], None]], None]) -> None:
        afterwards, self._afterwards = self._afterwards, None
        self._background.finish()
        if afterwards is not None:
            record, prune = afterwards
            record()
            if self._trainer.is_global_zero:
                call(prune)

    def _uses_store(self) -> bool:
        """Any other code on the way to the store may expect the file, or refuse a `Background`."""
        trainer, strategy = self._trainer, self._trainer.strategy
        on_the_way = (trainer, strategy, strategy.checkpoint_io)
        methods = {getattr(owner.save_checkpoint, "__func__", None) for owner in on_the_way}
        return methods <= _PASSING_IT_ON
