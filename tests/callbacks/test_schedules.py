import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR
from transformers import get_scheduler

from relit import RelitError
from relit.callbacks import LRSchedule, MinLRCosine
from tests.support.toy_module import (
    BeforeStep,
    Manual,
    Toy,
    batches,
    quiet_trainer,
    unsized_batches,
)

PLATEAU = "reduce_lr_on_plateau"
LOSSES = [5, 4, 4, 4, 4, 4, 4, 3, 3, 3, 3, 3, 3, 3]


class Validated(Toy):
    def validation_step(self, batch, batch_idx):
        loss = 0 if self.trainer.sanity_checking else LOSSES[self.current_epoch]
        self.log_dict({"eval_loss": float(loss), "eval_f1": 100.0 - loss})


def rate(trainer, module=None):
    return float(trainer.optimizers[0].param_groups[0]["lr"])


def rates(*callbacks, data=None, module=None, resume=None, **options):
    """The rate of every step, then the one left at the end."""
    module, record = module or Toy(), BeforeStep(rate)
    trainer = quiet_trainer(*callbacks, record, **options)
    val = batches(1) if isinstance(module, Validated) else None
    trainer.fit(module, data or batches(5), val, ckpt_path=resume, weights_only=True)
    return [*record.seen, rate(trainer)]


def saving(folder, **when):
    return ModelCheckpoint(folder, "{step}", save_top_k=-1, **when)


def test_worked_numbers():
    schedule = MinLRCosine(warmup_steps=100, min_lr=1e-4, total_steps=1100)
    seen = rates(schedule, data=batches(700), max_steps=1200)
    expected = {0: 0, 50: 5e-4, 100: 1e-3, 350: 8.682e-4, 600: 5.5e-4}
    assert {step: seen[step] for step in expected} == pytest.approx(expected, rel=1e-4)
    assert set(seen[1100:]) == {1e-4}


def test_cycles():
    seen = rates(MinLRCosine(min_lr=2e-4, num_cycles=1), max_steps=4)
    assert seen == pytest.approx([1e-3, 6e-4, 2e-4, 6e-4, 1e-3])


def test_short_accumulation_windows_count_and_the_rate_ends_at_its_minimum():
    seen = rates(MinLRCosine(min_lr=1e-4), max_epochs=3, accumulate_grad_batches=2)
    assert len(seen) == 9 + 1
    assert seen[-2] > seen[-1] == 1e-4


@pytest.mark.parametrize(
    ("warmup", "total", "peak_step"),
    [
        ({"warmup_ratio": 0.25}, 10, 3),
        ({"warmup_ratio": 0.07}, 100, 7),
        ({"warmup_ratio": 0.5, "warmup_steps": 2}, 10, 2),
    ],
)
def test_warm_up_length(warmup, total, peak_step):
    seen = rates(MinLRCosine(**warmup, total_steps=total), max_steps=10)
    assert seen.index(max(seen)) == peak_step


@pytest.mark.parametrize("schedule", [MinLRCosine(4), LRSchedule("polynomial", 4)])
def test_a_run_within_its_warm_up_works_and_says_so(schedule, caplog):
    assert rates(schedule, max_steps=4) == pytest.approx([0, 2.5e-4, 5e-4, 7.5e-4, 1e-3])
    assert "never reaches its peak" in caplog.text


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("linear", {}),
        ("cosine", {}),
        ("cosine", {"num_cycles": 1.5}),
        ("cosine_with_restarts", {"num_cycles": 3}),
        ("polynomial", {}),
        ("polynomial", {"power": 2, "min_lr": 1e-5}),
        ("constant", {}),
        ("constant_with_warmup", {}),
        ("inverse_sqrt", {}),
        ("inverse_sqrt", {"timescale": 7}),
    ],
)
def test_named_schedules_equal_stepping_transformers(name, options):
    warmup = 0 if name == "constant" else 3
    optimizer = Toy().configure_optimizers()
    theirs = {key.replace("min_lr", "lr_end"): value for key, value in options.items()}
    reference = get_scheduler(name, optimizer, warmup, 15, theirs)
    expected = []
    for _ in range(16):
        expected += reference.get_last_lr()
        optimizer.step()
        reference.step()
    assert rates(LRSchedule(name, warmup, **options), max_epochs=3) == expected


def test_named_cosine_does_not_climb_back():
    assert set(rates(LRSchedule("cosine", total_steps=4), max_steps=9)[4:]) == {0}


@pytest.mark.parametrize(
    "schedule", [MinLRCosine(min_lr=0.1), LRSchedule("polynomial", min_lr=0.1)]
)
def test_each_group_falls_from_its_own_peak_to_the_one_floor(schedule):
    tensor_rate = torch.tensor(0.5)

    def optimizer(weights):
        peaks = [0.3, tensor_rate, 0.1]
        groups = [{"params": w, "lr": lr} for w, lr in zip(weights, peaks, strict=False)]
        return torch.optim.SGD(groups, lr=1e-9)

    record = BeforeStep(lambda t, _: [float(g["lr"]) for g in t.optimizers[0].param_groups])
    quiet_trainer(schedule, record, max_steps=2).fit(Toy(optimizer), batches(2))
    assert record.seen == [pytest.approx([0.3, 0.5, 0.1]), pytest.approx([0.2, 0.3, 0.1])]
    assert tensor_rate == pytest.approx(0.1)


@pytest.mark.parametrize("make", [lambda: MinLRCosine(3, min_lr=1e-4), lambda: LRSchedule()])
def test_resume_finds_its_rate_and_a_longer_run_stretches(make, tmp_path):
    save = saving(tmp_path, every_n_train_steps=1)
    whole = rates(make(), save, max_steps=10, enable_checkpointing=True)
    for step in (2, 5, 7):
        assert rates(make(), max_steps=10, resume=tmp_path / f"step={step}.ckpt") == whole[step:]
    longer = rates(make(), max_steps=20, resume=tmp_path / "step=10.ckpt")
    assert longer == rates(make(), max_steps=20)[10:]


def plateau(**options):
    return LRSchedule(PLATEAU, factor=0.5, patience=1, cooldown=1, min_lr=1e-4, **options)


@pytest.mark.parametrize("options", [{}, {"monitor": "eval_f1", "mode": "max"}])
def test_plateau_equals_torch_and_ignores_the_sanity_check(options):
    optimizer = Toy().configure_optimizers()
    reference = ReduceLROnPlateau(optimizer, factor=0.5, patience=1, cooldown=1, min_lr=1e-4)
    expected = [1e-3]
    for loss in LOSSES:
        reference.step(loss)
        expected += reference.get_last_lr()
    assert expected[-1] == 1e-4
    schedule = plateau(**options)
    for _ in range(2):  # a second run starts afresh
        seen = rates(schedule, module=Validated(), data=batches(1), max_epochs=len(LOSSES))
        assert seen == expected


@pytest.mark.parametrize("at_epoch_end", [False, True])
def test_plateau_resumes(tmp_path, at_epoch_end):
    def run(*callbacks, **options):
        schedule = plateau(warmup_steps=2)
        return rates(
            schedule, *callbacks, module=Validated(), data=batches(1), max_epochs=14, **options
        )

    whole = run(saving(tmp_path, save_on_train_epoch_end=at_epoch_end), enable_checkpointing=True)
    assert whole[:3] == [0, 5e-4, 1e-3]
    for step in (1, 3, 4, 6, 9):
        assert run(resume=tmp_path / f"step={step}.ckpt") == whole[step:]


def test_plateau_on_another_metric_keeps_its_rate_and_forgets_its_best(tmp_path):
    run = {"module": Validated(), "data": batches(1)}
    rates(plateau(), saving(tmp_path), **run, max_epochs=7, enable_checkpointing=True)
    changed = plateau(monitor="eval_f1")
    seen = rates(changed, **run, max_epochs=8, resume=tmp_path / "step=7.ckpt")
    assert seen == [2.5e-4, 2.5e-4]
    assert changed.state_dict()["best"] == 97


def test_several_optimisers_share_one_count_of_steps():
    with pytest.raises(RelitError, match="several optimisers"):
        rates(LRSchedule(), module=Manual(), max_epochs=1)
    seen = rates(LRSchedule(), module=Manual(), max_steps=4)
    assert seen == [1e-3, 1e-3, 5e-4, 5e-4, 0]


def test_validate_does_not_move_the_plateau():
    schedule = plateau()
    before = schedule.state_dict()
    quiet_trainer(schedule).validate(Validated(), batches(1), verbose=False)
    assert schedule.state_dict() == before


def test_data_without_a_length_needs_a_total_only_where_the_curve_does():
    data = unsized_batches(2)
    with pytest.raises(RelitError, match="max_steps or total_steps"):
        rates(MinLRCosine(), data=data, max_epochs=1)
    assert rates(MinLRCosine(), data=data, max_steps=2) == pytest.approx([1e-3, 5e-4, 0])
    assert rates(LRSchedule("constant_with_warmup", 2), data=data, max_epochs=1) == [0, 5e-4, 1e-3]


def test_conflicts_are_explained():
    def scheduled(weights):
        optimizer = torch.optim.SGD(weights)
        return [optimizer], [StepLR(optimizer, 1)]

    with pytest.raises(RelitError, match="MinLRCosine and LRSchedule"):
        rates(MinLRCosine(), LRSchedule(), max_steps=1)
    with pytest.raises(RelitError, match="keep one schedule"):
        rates(LRSchedule("cosine"), LRSchedule("linear"), max_steps=1)
    with pytest.raises(RelitError, match="a scheduler of its own"):
        rates(MinLRCosine(), module=Toy(scheduled), max_steps=1)
    with pytest.raises(RelitError, match="number of steps is unknown"):
        rates(MinLRCosine(), max_epochs=-1)
    for schedule in (MinLRCosine(5, min_lr=0.1), LRSchedule("polynomial", min_lr=0.1)):
        with pytest.raises(RelitError, match=r"min_lr \(0.1\) is above the peak rate \(0.001\)"):
            rates(schedule, max_steps=10)
    with pytest.raises(RelitError, match="no validation"):
        rates(plateau(), max_steps=1)
    with pytest.raises(RelitError, match=r"'f1' is not logged.*eval_f1, eval_loss"):
        rates(plateau(monitor="f1"), module=Validated(), max_epochs=1)


@pytest.mark.parametrize(
    ("schedule", "options", "message"),
    [
        (MinLRCosine, {"warmup_steps": -1}, "warmup_steps is -1"),
        (MinLRCosine, {"warmup_steps": 0.1}, "use warmup_ratio"),
        (MinLRCosine, {"warmup_ratio": 10}, "warmup_ratio is 10"),
        (MinLRCosine, {"total_steps": 0}, "total_steps is 0"),
        (MinLRCosine, {"min_lr": float("nan")}, "min_lr is nan"),
        (MinLRCosine, {"num_cycles": 0}, "num_cycles is 0"),
        (LRSchedule, {"name": "cosin"}, "'cosin'.*linear, cosine"),
        (LRSchedule, {"name": "cosine", "min_lr": 1e-5}, "does not use min_lr.*MinLRCosine"),
        (LRSchedule, {"name": "constant", "warmup_steps": 5}, "constant_with_warmup"),
        (LRSchedule, {"name": PLATEAU, "factor": 1}, "factor is 1"),
        (LRSchedule, {"name": PLATEAU, "mode": "up"}, "min or max"),
    ],
)
def test_bad_values_are_explained(schedule, options, message):
    with pytest.raises(RelitError, match=message):
        schedule(**options)
