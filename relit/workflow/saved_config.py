"""The command line's resolved config, which is kept in the run directory."""

from lightning import Callback, LightningModule, Trainer

from relit.run.directory import RunDirectory
from relit.runtime import atomic


class SavedConfig(Callback):
    def __init__(self, text: str) -> None:
        self.text = text

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            run = RunDirectory(trainer.default_root_dir)
            run.refuse_foreign(run.config)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Only now has Requeue accepted these settings as the same run's.
        if trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            self.write(RunDirectory(trainer.default_root_dir))

    def write(self, run: RunDirectory) -> None:
        atomic.write_text(run.claim(run.config), self.text)
