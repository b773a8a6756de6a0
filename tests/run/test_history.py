"""Nothing that is logged, and no damage to metrics.csv, stops a run or `relit status`."""

import csv
import errno

import pytest
import torch
from lightning import Callback

from relit.commands import status
from relit.lit_modules.core.samples import log_samples
from relit.run import curves
from tests.run.test_own_files import fit, stop
from tests.support.curves import DRAWN
from tests.support.resuming import metric_rows
from tests.support.toy_module import quiet_trainer


class LogsDirectly(Callback):
    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        values = {"taken": torch.tensor(trainer.global_step), "phase": "warm", r"$\frac$": None}
        trainer.loggers[-1].log_metrics(values)


def test_values_with_no_step_go_to_the_current_one(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv(*next(iter(DRAWN.items())))
    stop(tmp_path, 3, LogsDirectly())
    fit(tmp_path, LogsDirectly())
    steps = [(row["step"], row["taken"]) for row in metric_rows(tmp_path)]
    assert steps == [(str(step), str(step)) for step in range(8)]
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    status.main([str(tmp_path)])
    assert ["taken", "7"] in [line.split()[:2] for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize("zeros", [7, csv.field_size_limit() + 1])
def test_a_zeroed_tail_is_left_out(zeros, tmp_path, capsys):
    fit(tmp_path / "unbroken")
    stop(tmp_path / "run", 3)
    with (tmp_path / "run/metrics.csv").open("ab") as file:
        file.write(b"3,0,0." + bytes(zeros) + b"5\n" + bytes(zeros))
    status.main([str(tmp_path / "run")])
    assert "3 of 8" in capsys.readouterr().out
    fit(tmp_path / "run")
    assert metric_rows(tmp_path / "run") == metric_rows(tmp_path / "unbroken")


def test_a_picture_that_cannot_be_drawn_is_only_a_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(curves, "_draw", lambda *arguments: 1 / 0)
    assert fit(tmp_path)["train_steps"] == 8
    assert "curves.png was not drawn: ZeroDivisionError" in caplog.text


def test_a_picture_that_meets_a_full_disk_is_drawn_at_the_next_start(tmp_path, monkeypatch):
    def no_room(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setenv(*next(iter(DRAWN.items())))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(curves, "_draw", no_room)
        fit(tmp_path)
    fit(tmp_path)
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_samples_show_control_characters_as_escapes(tmp_path):
    text = "\x1b[2J\x00\x07\x85\u202eé\tend\n"
    log_samples(quiet_trainer(default_root_dir=tmp_path), "eval", [{"text": text}])
    row = (tmp_path / "eval/samples.md").read_text(encoding="utf-8").splitlines()[-1]
    assert row == "| \\x1b&#91;2J\\x00\\x07\\x85\\u202eé\tend<br> |"
