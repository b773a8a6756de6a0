"""Requeue with a plain Trainer and a user's own module, in this process."""

import errno
import os
import signal
from pathlib import Path

import pytest
import torch
from lightning import seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

from relit import RelitError
from relit.callbacks import Requeue
from relit.datamodules import ResumableLoader
from tests.support.own_module import Noisy, Regressor
from tests.support.resuming import SignalAt, metric_rows
from tests.support.toy_module import quiet_trainer


def fit(root, *callbacks, model=Regressor, loader=None, ckpt_path=None, **options):
    seed_everything(0, verbose=False)
    module = model()
    defaults = {"max_epochs": 2, "logger": CSVLogger(root), "log_every_n_steps": 1}
    trainer = quiet_trainer(*callbacks, Requeue(), default_root_dir=root, **defaults | options)
    validation = ResumableLoader(Noisy(4), 2, shuffle=False)
    trainer.fit(module, loader or ResumableLoader(Noisy(7), 2), validation, ckpt_path=ckpt_path)
    return trainer


def interrupt(root, step, *callbacks, **options):
    with pytest.raises(SystemExit, match="75"):
        fit(root, SignalAt(step=step), *callbacks, **options)


def assert_same_weights(one, other):
    weights = [trainer.lightning_module.state_dict() for trainer in (one, other)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_the_callback_and_the_loader_are_all_it_takes(tmp_path):
    handlers = [signal.getsignal(number) for number in (signal.SIGUSR1, signal.SIGTERM)]
    unbroken = fit(tmp_path / "unbroken")
    interrupt(tmp_path / "run", 3, enable_progress_bar=True)
    assert_same_weights(fit(tmp_path / "run", enable_progress_bar=True), unbroken)
    assert metric_rows(tmp_path / "run") == metric_rows(tmp_path / "unbroken")
    again = SignalAt()
    assert_same_weights(fit(tmp_path / "run", again), unbroken)
    assert again.batches == []
    assert [signal.getsignal(number) for number in (signal.SIGUSR1, signal.SIGTERM)] == handlers


def test_workers_do_not_change_the_batches():
    def batches(workers):
        return [target for _, target in ResumableLoader(Noisy(7), 2, num_workers=workers)]

    state = torch.get_rng_state()
    torch.testing.assert_close(batches(0), batches(2), rtol=0, atol=0)
    assert torch.get_rng_state().equal(state)


def test_a_loader_that_cannot_resume_is_named_at_start_up(tmp_path, caplog):
    fit(tmp_path / "ours")
    assert "cannot be resumed exactly" not in caplog.text
    interrupt(tmp_path / "theirs", 1, loader=DataLoader(Noisy(7), 2))
    assert "the training DataLoader cannot be resumed exactly" in caplog.text
    assert fit(tmp_path / "theirs", loader=DataLoader(Noisy(7), 2)).global_step == 8


def test_a_run_stopped_by_max_time_goes_on_when_given_more(tmp_path):
    assert fit(tmp_path, max_time={"microseconds": 1}).global_step == 1
    assert fit(tmp_path, max_time={"microseconds": 1}).global_step == 1
    resumed = SignalAt()
    assert fit(tmp_path, resumed, max_time={"days": 1}).global_step == 8
    assert resumed.batches[0] == (0, 1)
    with pytest.raises(RelitError, match=r"data.examples was 7 and is now 8"):
        fit(tmp_path, loader=ResumableLoader(Noisy(8), 2))


def unrecorded(**arguments):
    module = Regressor(**arguments)
    module.hparams.clear()
    module.hparams.update(Regressor().hparams)
    return module


def test_a_changed_network_optimiser_or_data_set_is_refused(tmp_path):
    interrupt(tmp_path, 1)
    with pytest.raises(RelitError, match=r"embedding.weight was \(7, 4\) and is now \(7, 5\)"):
        fit(tmp_path, model=lambda: unrecorded(width=5))
    with pytest.raises(RelitError, match=r"data.examples was 7 and is now 8"):
        fit(tmp_path, loader=ResumableLoader(Noisy(8), 2))

    def with_sgd():
        module = Regressor()
        module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), lr=0.1)
        return module

    with pytest.raises(
        RelitError, match=r"was 'AdamW' and is now 'SGD'.*lr was 0.05 and is now 0.1"
    ):
        fit(tmp_path, model=with_sgd)


def test_the_highest_step_resumes_whatever_the_best_is(tmp_path):
    def worst():
        return ModelCheckpoint(monitor="val_loss", mode="max", save_last=True)

    interrupt(tmp_path, 10, worst(), max_epochs=3, enable_checkpointing=True)
    resumed = SignalAt()
    fit(tmp_path, worst(), resumed, max_epochs=3, enable_checkpointing=True)
    assert resumed.batches == [(2, 2), (2, 3)]


def test_ckpt_path_starts_a_run_and_then_gives_way(tmp_path):
    interrupt(tmp_path / "other", 2)
    start = tmp_path / "other/checkpoints/resume-00000002.ckpt"
    interrupt(tmp_path / "run", 5, ckpt_path=start)
    with pytest.raises(RelitError, match=r"resumes from its own resume-00000005.ckpt, not from"):
        fit(tmp_path / "run", ckpt_path=tmp_path / "third.ckpt")
    resumed = SignalAt()
    assert_same_weights(fit(tmp_path / "run", resumed, ckpt_path=start), fit(tmp_path / "unbroken"))
    assert resumed.batches[0] == (1, 1)


@pytest.mark.parametrize("number", [errno.EACCES, errno.ENOSPC])
def test_a_denied_write_or_a_full_disk_is_loud(number, tmp_path, monkeypatch):
    interrupt(tmp_path, 1)
    real_open = Path.open

    def failing_open(path, mode="r", *arguments, **options):
        if ".ckpt" in path.name and "w" in mode:
            if number == errno.ENOSPC:
                return real_open(Path("/dev/full"), mode, *arguments, **options)
            raise PermissionError(number, os.strerror(number))
        return real_open(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", failing_open)
    with pytest.raises(
        OSError, match=f"cannot write .*resume-00000003.ckpt: {os.strerror(number)}"
    ):
        fit(tmp_path, SignalAt(step=3))
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["resume-00000001.ckpt"]


def test_checkpoints_hold_plain_data_or_are_refused_at_once(tmp_path):
    def with_objects():
        module = Regressor()
        module.hparams.update(folder=tmp_path, activation=torch.nn.Tanh())
        return module

    fit(tmp_path / "run", model=with_objects)
    path = tmp_path / "run/checkpoints/resume-00000008.ckpt"
    saved = torch.load(path, weights_only=True)
    assert saved["hyper_parameters"]["folder"] == str(tmp_path)
    torch.save(saved | {"relit_format": 4}, path)
    with pytest.raises(RelitError, match="has format 4, and this relit reads up to 3"):
        fit(tmp_path / "run", model=with_objects)

    class Pickling(Regressor):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["data"] = Noisy(1)

    with pytest.raises(RelitError, match=r"would hold tests.support.own_module.Noisy"):
        fit(tmp_path / "pickling", model=Pickling)


@pytest.mark.parametrize(
    "arguments", [{"signal": "SIGFOO"}, {"signal": 9}, {"keep": 0}, {"every_n_steps": 0}]
)
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(RelitError, match=f"Requeue's {next(iter(arguments))}"):
        Requeue(**arguments)
