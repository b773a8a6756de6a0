"""Ctrl-C at any moment: a KeyboardInterrupt, the handlers back, and an exact resume."""

import signal

import pytest
from lightning import Callback, seed_everything
from lightning.pytorch.loggers import CSVLogger

import relit
from relit.callbacks import FreezeEmbeddings, MinLRCosine, Requeue
from relit.datamodules import BaseDataModule
from tests.support import processes, tiny_qa
from tests.support.own_module import Noisy, Regressor
from tests.support.resuming import SignalAt, run_state
from tests.support.toy_module import quiet_trainer


@pytest.fixture(autouse=True)
def default_handler():
    """A shell starts background jobs with SIGINT ignored."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, earlier) is signal.default_int_handler


def make(root, *callbacks):
    seed_everything(0, verbose=False)
    callbacks += (MinLRCosine(warmup_steps=1), FreezeEmbeddings(0.5))
    options = {"max_epochs": 2, "logger": CSVLogger(root), "log_every_n_steps": 1}
    data = BaseDataModule(Noisy(5), Noisy(3), Noisy(3), batch_size=2)
    trainer = quiet_trainer(*callbacks, default_root_dir=root, **options)
    return trainer, Regressor(plateau=False), data


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    root, counter = tmp_path_factory.mktemp("unbroken"), SignalAt()
    relit.fit(*make(root, counter))
    return run_state(root), counter.moments


@pytest.mark.parametrize("same_objects", [False, True])
def test_an_interrupt_at_any_moment_changes_nothing(same_objects, unbroken, tmp_path):
    expected, moments = unbroken
    for tick, moment in enumerate(moments):
        root, stop = tmp_path / str(tick), SignalAt(tick=tick, signal="SIGINT")
        run = make(root, stop)
        with pytest.raises(KeyboardInterrupt):
            relit.fit(*run)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        stop.tick = None
        relit.fit(*(run if same_objects else make(root)))
        assert run_state(root) == expected, (tick, moment)


@pytest.mark.parametrize("same_objects", [False, True])
def test_a_second_interrupt_does_not_wait_for_a_save(same_objects, unbroken, tmp_path):
    stops = [SignalAt(step=5, signal="SIGINT") for _ in range(2)]
    run = make(tmp_path, Requeue(every_n_steps=2, asynchronous=False), *stops)
    with pytest.raises(KeyboardInterrupt):
        relit.fit(*run)
    assert max(tmp_path.glob("checkpoints/*")).name == "resume-00000004.ckpt"
    for stop in stops:
        stop.step = None
    relit.fit(*(run if same_objects else make(tmp_path)))
    assert run_state(tmp_path) == unbroken[0]


def test_a_plain_trainer_interrupted_before_its_setup(tmp_path):
    trainer, model, data = make(tmp_path, Requeue())
    data.prepare_data = lambda: signal.raise_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(model, data)


def test_the_users_own_handler_is_left_in_charge(tmp_path):
    seen = []
    signal.signal(signal.SIGINT, lambda number, frame: seen.append(number))
    results = relit.fit(*make(tmp_path, SignalAt(step=2, signal="SIGINT")))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    assert seen == [signal.SIGINT] and results["train_steps"] == 6


class DefaultHandler(Callback):
    def setup(self, trainer, pl_module, stage):
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "code"), [(1, 130), (2, 75)])
def test_the_command_saves_and_leaves_quietly(ranks, code, tmp_path):
    stop = {
        "class_path": "tests.support.resuming.SignalAt",
        "init_args": {"step": 2, "signal": "SIGINT"},
    }
    callbacks = [{"class_path": f"{__name__}.DefaultHandler"}, stop]
    config = tiny_qa.write_config(tmp_path, trainer={"callbacks": callbacks})
    output = processes.relit("fit", *config, ranks=ranks, code=code)
    assert "interrupted; run the same command" in output and "Traceback" not in output
    assert "resuming at step 2" in processes.relit("fit", *config, ranks=ranks)
