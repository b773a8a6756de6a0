"""Each private field of Lightning's that a resume repairs, against an unbroken run.

When a new Lightning release fails here, callbacks/resume/lightning_state.py needs to follow it.
"""

import signal
from datetime import timedelta

import pytest
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy

from relit.callbacks.resume.lightning_state import extend_collective_timeout
from relit.runtime import signals
from tests.resume.test_requeue_own_module import fit, interrupt
from tests.support.resuming import SignalAt

FIELDS = {
    "fit_loop._restarting": lambda t: t.fit_loop.restarting,
    "epoch_progress": lambda t: t.fit_loop.epoch_progress.state_dict(),
    "batch_progress": lambda t: t.fit_loop.epoch_loop.batch_progress.state_dict(),
    "_batches_that_stepped": lambda t: t.fit_loop.epoch_loop._batches_that_stepped,
    "max_steps": lambda t: t.max_steps,
    "accumulate_grad_batches": lambda t: t.accumulate_grad_batches,
    "val_loop.batch_progress": lambda t: t.fit_loop.epoch_loop.val_loop.batch_progress.state_dict(),
    "_seen_batches": lambda t: dict(t.fit_loop.epoch_loop.val_loop._seen_batches_per_dataloader),
    "_callback_metrics": lambda t: {name: v.item() for name, v in t.callback_metrics.items()},
    "_last_global_step_saved": lambda t: t.checkpoint_callback._last_global_step_saved,
}


class Probe(Callback):
    def __init__(self):
        self.seen = {name: [] for name in FIELDS}

    def read(self, trainer, *arguments):
        if not trainer.sanity_checking:
            for name, field in FIELDS.items():
                self.seen[name].append(field(trainer))

    on_train_batch_end = on_validation_end = on_train_epoch_end = read


@pytest.fixture(scope="module")
def probes(tmp_path_factory):
    """Steps 1 to 4 are the first epoch, 5 and 6 the second. A validation follows 2, 4, 5 and 6."""
    root = tmp_path_factory.mktemp("fields")
    unbroken, broken = Probe(), Probe()
    options = {"max_steps": 6, "val_check_interval": 2, "enable_checkpointing": True}

    def callbacks(probe):
        return probe, ModelCheckpoint(), GradientAccumulationScheduler({1: 2})

    fit(root / "unbroken", *callbacks(unbroken), **options)
    for step in range(1, 7):
        interrupt(root / "broken", step, *callbacks(broken), **options)
    fit(root / "broken", *callbacks(broken), **options)
    return unbroken.seen, broken.seen


@pytest.mark.parametrize("field", FIELDS)
def test_a_field_is_as_in_an_unbroken_run(field, probes):
    unbroken, broken = probes
    assert len(unbroken[field]) == 14 and broken[field] == unbroken[field]


def test_lightnings_handlers_are_not_installed(tmp_path):
    class Handlers(Callback):
        def on_train_start(self, trainer, pl_module):
            self.seen = {signal.getsignal(number) for number in (signal.SIGUSR1, signal.SIGTERM)}

    handlers = Handlers()
    fit(tmp_path, handlers, max_epochs=1)
    assert handlers.seen == {signals._note}


def test_another_jobs_hpc_checkpoint_is_ignored(tmp_path, monkeypatch):
    monkeypatch.setattr(SLURMEnvironment, "detect", lambda: True)
    monkeypatch.setenv("SLURM_PROCID", "0")
    monkeypatch.setenv("SLURM_LOCALID", "0")
    monkeypatch.setenv("SLURM_NTASKS", "1")
    (tmp_path / "hpc_ckpt_1.ckpt").write_text("another job's")
    seen = SignalAt()
    fit(tmp_path, seen, max_epochs=1)
    assert seen.batches[0] == (0, 0)


def test_only_the_default_timeout_of_collectives_is_extended():
    def in_force(minutes, **options):
        trainer = Trainer(accelerator="cpu", strategy=DDPStrategy(**options), logger=False)
        return extend_collective_timeout(trainer, timedelta(minutes=minutes)).total_seconds() / 60

    assert (in_force(60), in_force(1), in_force(60, timeout=timedelta(minutes=5))) == (60, 30, 5)
