"""An interruption at every moment of a small run ends like no interruption at all."""

from collections import Counter

import pytest
from lightning import Trainer, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint

import relit
from relit.callbacks import EpochWeights, FreezeEmbeddings, GradNormLogger, MinLRCosine, Requeue
from relit.datamodules import BaseDataModule, QADataModule
from relit.lit_modules import QAModule
from tests.support import processes, tiny_qa
from tests.support.own_module import Noisy, Regressor
from tests.support.resuming import SignalAt, run_state

pytestmark = pytest.mark.slow
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}


def qa_run(pretrained, workers=0, **trainer):
    """Per rank: five micro-batches an epoch, the last one a filler on all ranks but the first."""
    ranks = processes.layout()["devices"]
    data = QADataModule(
        tiny_qa.questions(8 * ranks + 1),
        tiny_qa.questions(2 * ranks + 1, seed=1),
        tiny_qa.questions(2 * ranks + 1, seed=2),
        batch_size=2,
        num_workers=workers,
        **tiny_qa.WINDOWS,
    )
    callbacks = [
        MinLRCosine(warmup_steps=1, min_lr=1e-3),
        FreezeEmbeddings(freeze_epochs=0.5),
        GradNormLogger(),
        EpochWeights(),
        ModelCheckpoint(monitor="eval_loss", save_top_k=2),
    ]
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0, "log_every_n_steps": 2}
    return QAModule(pretrained, lr=1e-2, weight_decay=0.1), data, callbacks, options | trainer


def own_run(pretrained, workers=0, patience=99, **trainer):
    data = BaseDataModule(Noisy(7), Noisy(4), Noisy(3), batch_size=2, num_workers=workers)
    callbacks = [
        ModelCheckpoint(monitor="val_loss", save_top_k=2),
        EarlyStopping("val_loss", patience=patience, min_delta=100),
        LearningRateMonitor("step"),
    ]
    return Regressor(), data, callbacks, {"log_every_n_steps": 1} | trainer


def attempt(scenario, folder, signal):
    """Fit in this process; whether it finished."""
    build, pretrained, options = scenario
    seed_everything(1, verbose=False)
    model, data, callbacks, options = build(pretrained, **options)
    trainer = Trainer(
        default_root_dir=folder,
        callbacks=[*callbacks, Requeue(every_n_steps=4), signal],
        **QUIET | processes.layout() | options,
    )
    try:
        relit.fit(trainer, model, data)
    except SystemExit as stop:
        assert stop.code == (75 if trainer.is_global_zero else 0)
        return False
    return True


def sweep(scenario, root, signalling):
    unbroken = SignalAt()
    assert attempt(scenario, root / "unbroken", unbroken)
    expected, stops = run_state(root / "unbroken"), Counter()
    for tick, moment in enumerate(unbroken.moments):
        first, second = SignalAt(tick=tick, **signalling), SignalAt()
        if not attempt(scenario, root / str(tick), first):
            stops[moment] += 1
            assert attempt(scenario, root / str(tick), second)
        assert run_state(root / str(tick)) == expected, f"tick {tick}: {moment}"
        # Starting over would end identical too.
        assert first.batches + second.batches == unbroken.batches, f"tick {tick}: {moment}"
    return unbroken.moments, stops


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    return tiny_qa.save_model(tmp_path_factory.mktemp("bert"))


SWEEPS = {
    "qa": (1, qa_run, {"max_epochs": 2}, {}),
    "qa-bf16-max-steps": (
        1,
        qa_run,
        {"max_steps": 4, "val_check_interval": 2, "precision": "bf16-mixed"},
        {},
    ),
    "qa-2-ranks-workers-sigterm": (
        2,
        qa_run,
        {"max_steps": 3, "workers": 1},
        {"rank": 1, "signal": "SIGTERM", "with_workers": True},
    ),
    "qa-3-ranks": (3, qa_run, {"max_steps": 3}, {"rank": 2}),
    "own-workers": (1, own_run, {"max_epochs": 2, "workers": 2}, {"with_workers": True}),
    "own-early-stop": (1, own_run, {"max_epochs": 9, "patience": 2, "val_check_interval": 3}, {}),
    "own-2-ranks": (2, own_run, {"max_epochs": 2}, {"rank": 1}),
    "own-validation-inside-steps": (
        1,
        own_run,
        {
            "max_epochs": 2,
            "accumulate_grad_batches": 2,
            "val_check_interval": 3,
            "check_val_every_n_epoch": None,
        },
        {},
    ),
}


@pytest.mark.parametrize("name", SWEEPS)
def test_interruption_at_every_moment(name, pretrained, tmp_path):
    ranks, build, options, signalling = SWEEPS[name]
    scenario = (build, pretrained, options)
    moments, stops = processes.run(sweep, scenario, tmp_path, signalling, ranks=ranks)[0]
    # Only after the test's last batch is there nothing left to interrupt.
    assert sum(stops.values()) == len(moments) - 1
    assert {"start", "train", "validation", "save"} <= set(stops)


def chain(scenario, root):
    unbroken = SignalAt()
    assert attempt(scenario, root / "unbroken", unbroken)
    batches = []
    for restarts in range(100):
        # Mostly early ticks, with a later one now and then to let a validation end.
        signal = SignalAt(tick=1 + restarts % 5)
        finished = attempt(scenario, root / "broken", signal)
        batches += signal.batches
        if finished:
            break
    assert run_state(root / "broken") == run_state(root / "unbroken")
    assert batches == unbroken.batches
    return restarts


@pytest.mark.parametrize("build", [qa_run, own_run])
def test_one_interruption_straight_after_another(build, pretrained, tmp_path):
    scenario = (build, pretrained, {"max_epochs": 3, "val_check_interval": 2})
    assert processes.run(chain, scenario, tmp_path)[0] >= 8


def extend(scenario, longer, root):
    build, pretrained, _ = scenario
    first, second, unbroken = SignalAt(), SignalAt(), SignalAt()
    assert attempt(scenario, root / "extended", first)
    assert attempt((build, pretrained, longer), root / "extended", second)
    assert attempt((build, pretrained, longer), root / "unbroken", unbroken)
    assert first.batches + second.batches == unbroken.batches
    return [run_state(root / name) for name in ("extended", "unbroken")]


def steady_run(pretrained, **trainer):
    """Nothing in it depends on the run's length, or acts at the end of an epoch."""
    data = BaseDataModule(Noisy(7), batch_size=2)
    return Regressor(plateau=False), data, [], {"enable_checkpointing": False} | trainer


@pytest.mark.parametrize(
    ("shorter", "longer"),
    [
        ({"max_epochs": 1}, {"max_epochs": 3}),
        ({"max_steps": 4}, {"max_steps": 9}),
        ({"max_steps": 3}, {"max_steps": 9}),
        ({"max_steps": 2, "max_epochs": 1}, {"max_epochs": 1}),
    ],
)
def test_a_finished_run_made_longer_ends_like_the_longer_run(shorter, longer, tmp_path):
    extended, unbroken = processes.run(extend, (steady_run, None, shorter), longer, tmp_path)[0]
    assert extended["model/model.safetensors"] == unbroken["model/model.safetensors"]
    assert extended["all_results.json"] == unbroken["all_results.json"]
