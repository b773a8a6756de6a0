"""`relit status`, on runs that are stopped, live and finished."""

import json
import os
import re
import subprocess
import sys

import pytest
from lightning import Callback
from lightning.pytorch.loggers import CSVLogger

import relit
from relit import RelitError
from relit.commands import status as status_command
from relit.datamodules import BaseDataModule
from tests.support.own_module import Noisy, Regressor
from tests.support.resuming import SignalAt, metric_rows
from tests.support.toy_module import quiet_trainer

COMMAND = "import sys, relit.__main__ as m; m.main(); assert 'torch' not in sys.modules"


def status(root):
    command = [sys.executable, "-c", COMMAND, "status", root]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    return dict(re.split(r"\s{2,}", line) for line in lines)


def fit(root, *callbacks, logged=True):
    options = {"max_epochs": 3, "logger": logged and CSVLogger(root), "log_every_n_steps": 1}
    trainer = quiet_trainer(*callbacks, default_root_dir=root, **options)
    return relit.fit(trainer, Regressor(), BaseDataModule(Noisy(7), Noisy(3), batch_size=2))


class Look(Callback):
    def on_train_epoch_end(self, trainer, pl_module):
        self.seen = status(trainer.default_root_dir)


def test_status_follows_a_run_to_its_end(tmp_path):
    for restarts, step in enumerate((2, 6)):
        with pytest.raises(SystemExit):
            fit(tmp_path, SignalAt(step=step))
        seen = status(tmp_path)
        assert seen["state"].startswith("stopped") and seen["restarts"] == str(restarts)
        assert seen["step"] == f"{step} of 12" and seen["checkpoint"].startswith(f"step {step},")
    rows = metric_rows(tmp_path)
    (validated,) = (row for row in rows if row["val_loss"])
    assert seen["loss_step"].split()[0] == f"{float(rows[-1]['loss_step']):.5g}"
    assert seen["val_loss"] == f"{float(validated['val_loss']):.5g} (step {validated['step']})"

    look = Look()
    fit(tmp_path, look)
    assert look.seen["state"].startswith(f"running (process {os.getpid()} on ")
    assert int(look.seen["step"].split()[0]) > 6 and look.seen["checkpoint"].startswith("step 6,")
    seen, results = status(tmp_path), json.loads((tmp_path / "all_results.json").read_text())
    assert (seen["state"], seen["step"], seen["restarts"]) == ("finished", "12 of 12", "2")
    assert seen["eval_val_loss"] == f"{results['eval_val_loss']:.5g}"


def test_status_needs_no_metrics_and_skips_a_half_written_row(tmp_path):
    with pytest.raises(SystemExit):
        fit(tmp_path, SignalAt(step=3), logged=False)
    assert status(tmp_path)["step"] == "3 of 12"
    (tmp_path / "metrics.csv").write_text("step,epoch,loss\n4,1,0.25\n5,1,1e-")
    seen = status(tmp_path)
    assert (seen["step"], seen["loss"]) == ("4 of 12", "0.25")


def test_a_folder_with_no_run_is_named_and_left_alone(tmp_path):
    with pytest.raises(RelitError, match="there is no run in"):
        status_command.main([str(tmp_path / "typo")])
    assert not list(tmp_path.iterdir())


def test_a_damaged_file_is_named(tmp_path):
    (tmp_path / "progress.json").write_text("")
    with pytest.raises(RelitError, match=r"progress.json is damaged"):
        status_command.main([str(tmp_path)])
