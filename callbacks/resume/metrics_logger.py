"""metrics.csv: one history for a run, however often it restarts."""

import csv
import io
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from lightning import Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor

from relit.run.directory import RunDirectory
from relit.run.history import read_rows
from relit.runtime import atomic


class MetricsLogger(Logger):
    """Writes one row per step of a fit, at once. `Requeue` adds it and rewinds it on a resume."""

    def __init__(self, root: str | Path) -> None:
        super().__init__()
        self._run = RunDirectory(root)
        self._columns: list[str] = []
        self._closed_rows = 0
        # The last row stays open: training and validation report the same step separately.
        self._open_row: dict[str, str] = {}
        self._open_row_offset = 0
        self._trainer: Trainer | None = None
        self.recording = False

    def follow(self, trainer: Trainer) -> None:
        """What is logged with no step goes to this trainer's current one."""
        self._trainer = trainer

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self._run.root)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """They are in config.yaml and in every checkpoint."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if not self.recording:
            return
        values = {name: _number(value) for name, value in metrics.items()}
        step = values.pop("step", step)
        if step is None:
            step = self._trainer.global_step if self._trainer else 0
        row = {"step": str(int(step))} | {name: str(value) for name, value in values.items()}
        closed = []
        if self._open_row.get("step") == row["step"]:
            row = self._open_row | row
        elif self._open_row:
            closed = [self._open_row]
        self._open_row = row
        new = [name for name in row if name not in self._columns]
        if new or not self._run.metrics.exists():
            self._columns += new
            self._rewrite(self._read_closed() + closed)
            return
        closed_lines = self._lines(closed)
        with atomic.naming(self._run.metrics), self._run.metrics.open("r+b") as file:
            file.seek(self._open_row_offset)
            file.write(closed_lines + self._lines([row]))
            file.truncate()
        self._closed_rows += len(closed)
        self._open_row_offset += len(closed_lines)

    def position(self) -> dict[str, Any]:
        """Where to rewind to. What it covers is made to outlive the node."""
        if self._open_row and self._run.metrics.exists():
            atomic.sync(self._run.metrics)
        return {"columns": self._columns[:], "closed": self._closed_rows, "open": self._open_row}

    @rank_zero_only
    def rewind(self, position: Mapping[str, Any] | None) -> None:
        """Drop what was logged after `position`; those steps are about to run again."""
        self._run = RunDirectory(self._run.root)  # The files may have been moved aside.
        position = position or {"columns": ["step", "epoch"], "closed": 0, "open": {}}
        self._columns = list(position["columns"])
        self._closed_rows, self._open_row = position["closed"], position["open"]
        self._rewrite(self._read_closed())
        self.recording = True

    def _read_closed(self) -> list[dict[str, str]]:
        return list(islice(read_rows(self._run.metrics), self._closed_rows))

    def _rewrite(self, closed: list[dict[str, str]]) -> None:
        head = self._lines([{name: name for name in self._columns}, *closed])
        with atomic.replacing(self._run.claim(self._run.metrics)) as partial:
            partial.write_bytes(head + self._lines([self._open_row] if self._open_row else []))
        self._closed_rows, self._open_row_offset = len(closed), len(head)

    def _lines(self, rows: Iterable[dict[str, str]]) -> bytes:
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns, extrasaction="ignore", lineterminator="\n")
        writer.writerows(rows)
        return text.getvalue().encode()


def _number(value: Any) -> Any:
    """Lightning unwraps the tensors that go through `self.log`, but not those logged directly."""
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
