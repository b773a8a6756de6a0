from lightning import Callback, LightningModule, Trainer

from relit.models.sharding.stand_in import readable_on_rank_zero
from relit.run.directory import RunDirectory
from relit.run.export import export


class EpochWeights(Callback):
    """Exports the model to `epochs/<n>/` after each whole epoch, counting from 1."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        run = RunDirectory(trainer.default_root_dir)
        if stage == "fit" and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            run.refuse_foreign(*(path for path in run.epochs.glob("*") if path.name.isdecimal()))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_last_batch and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            with readable_on_rank_zero(pl_module) as module:
                if trainer.is_global_zero:
                    run = RunDirectory(trainer.default_root_dir)
                    export(module, run.claim(run.epochs / str(trainer.current_epoch + 1)))
