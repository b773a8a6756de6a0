"""A table of a few generated texts, for reading while a run goes on."""

from collections.abc import Mapping, Sequence

from lightning import Trainer
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger

from relit.run.directory import RunDirectory
from relit.runtime import atomic
from relit.runtime.literal import in_markdown
from relit.tasks.named_sets import prefix_of


def log_samples(trainer: Trainer, split: str, rows: Sequence[Mapping[str, str]]) -> None:
    """Write samples.md beside the predictions, and send the same table to W&B and TensorBoard."""
    if not rows or not trainer.is_global_zero or trainer.sanity_checking or trainer.fast_dev_run:  # type: ignore[attr-defined]
        return
    columns, cells = list(rows[0]), [list(row.values()) for row in rows]
    lines = [columns, ["---"] * len(columns), *([in_markdown(c) for c in row] for row in cells)]
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    run = RunDirectory(trainer.default_root_dir)
    name = getattr(trainer.lightning_module, "current_set", "")
    atomic.write_text(run.claim(run.root / split / name / "samples.md"), table)
    title = f"{prefix_of(split, name)}_samples"
    for logger in trainer.loggers:
        if isinstance(logger, WandbLogger):
            logger.log_text(title, columns, cells, step=trainer.global_step)
        elif isinstance(logger, TensorBoardLogger):
            logger.experiment.add_text(title, table, trainer.global_step)
