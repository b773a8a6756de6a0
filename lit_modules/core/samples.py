"""A table of a few generated texts, for reading while a run goes on."""

import html
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from lightning import Trainer
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger

from relit.runtime import atomic


def log_samples(trainer: Trainer, split: str, rows: Sequence[Mapping[str, str]]) -> None:
    """Write `<split>/samples.md`, and send the same table to W&B and TensorBoard."""
    if not rows or not trainer.is_global_zero or trainer.sanity_checking or trainer.fast_dev_run:  # type: ignore[attr-defined]
        return
    columns, cells = list(rows[0]), [list(row.values()) for row in rows]
    lines = [columns, ["---"] * len(columns), *([_literal(c) for c in row] for row in cells)]
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    atomic.write_text(Path(trainer.default_root_dir, split, "samples.md"), table)
    for logger in trainer.loggers:
        if isinstance(logger, WandbLogger):
            logger.log_text(f"{split}_samples", columns, cells, step=trainer.global_step)
        elif isinstance(logger, TensorBoardLogger):
            logger.experiment.add_text(f"{split}_samples", table, trainer.global_step)


def _literal(text: str) -> str:
    """A cell that shows as `text`, and never as Markdown or HTML."""
    special = r"[\\`*_\[\]|~$\u2028\u2029]"
    escaped = re.sub(special, lambda m: f"&#{ord(m[0])};", html.escape(text, quote=False))
    return re.sub(r"\r\n?|\n", "<br>", escaped)
