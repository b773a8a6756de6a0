"""A step with a non-finite gradient changes nothing, and a streak of them fails the run."""

import json
import math
import re
from copy import deepcopy
from functools import partial

import pytest
import torch
from lightning import Callback, LightningModule, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn, optim
from torchmetrics import MeanAbsoluteError

import relit
from relit import RelitError
from relit.callbacks import EpochWeights, Requeue
from relit.callbacks.resume.metrics_logger import MetricsLogger
from relit.commands import status
from relit.datamodules import CausalLMDataModule, ResumableLoader
from relit.lit_modules.core.checkpoint_export import export_checkpoint
from relit.run import checkpoints
from tests.support import processes, tiny_causal
from tests.support.resuming import SignalAt, metric_rows, run_state
from tests.support.tiny_qa import write_jsonl
from tests.support.toy_module import quiet_trainer

FUSED = partial(optim.AdamW, lr=0.1, fused=True)
POINTS = torch.randn(24, 3, generator=torch.Generator().manual_seed(0))


class Line(LightningModule):
    def __init__(self, optimizer=FUSED, nan_at=(), norm=False):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.BatchNorm1d(3) if norm else nn.Identity(), nn.Linear(3, 1))
        self.error = MeanAbsoluteError()
        self.make_optimizer, self.nan_at = optimizer, nan_at

    def training_step(self, batch, batch_idx):
        predicted = self.layers(batch * (math.nan if self.global_step + 1 in self.nan_at else 1))
        loss = (predicted.float() - 1).square().mean()
        self.error(predicted.detach().float(), torch.ones(len(batch), 1, device=self.device))
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        self.log("error", self.error, on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


class Spoil(Callback):
    """Makes one number of the gradient infinite at these steps, on one rank."""

    def __init__(self, *steps, rank=0):
        self.steps, self.rank = steps, rank

    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        if trainer.global_step + 1 in self.steps and trainer.global_rank == self.rank:
            optimizer.param_groups[0]["params"][0].grad.view(-1)[0] = math.inf


class States(Callback):
    def __init__(self):
        self.after = {}

    def on_train_batch_end(self, trainer, pl_module, *arguments):
        state = [pl_module.state_dict(), *(one.state_dict()["state"] for one in trainer.optimizers)]
        self.after.setdefault(trainer.global_step, deepcopy(state))


def fit(root, *callbacks, module=None, save_every=None, **options):
    seed_everything(0, verbose=False)
    defaults = {"max_steps": 6, "log_every_n_steps": 4, "logger": MetricsLogger(root)}
    callbacks = (*callbacks, Requeue(every_n_steps=save_every))
    trainer = quiet_trainer(*callbacks, default_root_dir=root, **defaults | options)
    trainer.fit(module or Line(), ResumableLoader(POINTS, 2))
    return trainer


def saved_steps(root):
    return [checkpoints.step_of(p) for p in checkpoints.resume_checkpoints(root / "checkpoints")]


def half_precision(**options):
    return {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", **options))}


def assert_equal(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (FUSED, {}),
        (FUSED, {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2}),
        (FUSED, {"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"}),
        (FUSED, {"precision": "bf16-true"}),
        (optim.AdamW, {}),
        (optim.AdamW, half_precision(init_scale=8)),
        (partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1, fused=True), {}),
        (optim.Adafactor, {}),
    ],
)
def test_a_skipped_step_changes_no_weight_and_no_state(optimizer, options, tmp_path):
    states = States()
    fit(tmp_path, Spoil(1, 3), states, module=Line(optimizer), **options)
    start = Line().to(states.after[1][0]["layers.1.weight"].dtype)
    assert_equal(states.after[1][0], start.state_dict())
    assert_equal(states.after[3], states.after[2])
    weights = [states.after[step][0]["layers.1.weight"] for step in (3, 6)]
    assert not torch.equal(*weights) and weights[1].isfinite().all()
    assert metric_rows(tmp_path)[0]["skipped_steps"] == "2.0"


def test_the_run_equals_a_plain_loop_that_leaves_those_batches_out(tmp_path, caplog):
    module = Line(nan_at=(2, 5), norm=True)
    fit(tmp_path, module=module, max_steps=12, gradient_clip_val=0.5)
    plain, losses, errors = Line(norm=True), [], []
    optimizer = plain.configure_optimizers()
    batches = list(ResumableLoader(POINTS, 2))
    for batch in (batch for step, batch in enumerate(batches, 1) if step not in (2, 5)):
        optimizer.zero_grad()
        misses = plain.layers(batch) - 1
        misses.square().mean().backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        optimizer.step()
        losses.append(misses.square().mean().item())
        errors.append(misses.abs().mean().item())
    assert_equal(list(module.parameters()), list(plain.parameters()))
    assert_equal(module.layers[0].running_var, plain.layers[0].running_var)
    last = metric_rows(tmp_path)[-1]
    assert float(last["loss"]) == pytest.approx(sum(losses) / 10)
    assert float(last["error"]) == pytest.approx(sum(errors) / 10)
    first, second = (POINTS.tolist().index(point) for point in batches[4].tolist())
    assert (
        f"step 5, whose gradient is not finite (epoch 0, batch 4: examples {first}, {second})"
        in (caplog.text)
    )


def test_lbfgs_is_put_back_when_a_later_gradient_of_its_step_fails(tmp_path):
    class SpoilSecond(Spoil):
        calls = 0

        def on_before_optimizer_step(self, trainer, *arguments):
            self.calls += trainer.global_step + 1 in self.steps
            if self.calls == 2:
                super().on_before_optimizer_step(trainer, *arguments)

    states, spoil = States(), SpoilSecond(2)
    fit(tmp_path, spoil, states, module=Line(partial(optim.LBFGS, lr=0.1, max_iter=3)), max_steps=3)
    assert spoil.calls == 2
    assert repr(states.after[2]) == repr(states.after[1])


@pytest.mark.parametrize("log_every", [1, 7, 1000])
def test_ten_in_a_row_fail_and_leave_the_checkpoint_from_before(log_every, tmp_path):
    options = {"max_steps": 30, "log_every_n_steps": log_every}
    fit(tmp_path / "nine", Spoil(*range(8, 17)), **options)
    for _ in range(2):
        with pytest.raises(
            RelitError, match=r"from step 8 \(epoch 0, batch 7: examples \d+, \d+\)"
        ):
            fit(tmp_path / "ten", Spoil(*range(8, 18)), save_every=2, **options)
        assert saved_steps(tmp_path / "ten") == [6]
    mended, healthy = (fit(tmp_path / name, **options) for name in ("ten", "healthy"))
    assert_equal(mended.lightning_module.state_dict(), healthy.lightning_module.state_dict())


def test_a_run_that_ends_in_a_streak_fails_across_a_restart_too(tmp_path):
    with pytest.raises(SystemExit):
        fit(tmp_path, Spoil(5, 6), SignalAt(step=5), save_every=3)
    with pytest.raises(RelitError, match=r"from step 5 .* to the run's end.*resume-00000003"):
        fit(tmp_path, Spoil(5, 6), save_every=3)


def test_one_of_two_optimisers_can_diverge_alone(tmp_path):
    class Pair(Line):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            self.layers[1].bias.grad.fill_(math.nan)
            for optimizer in self.optimizers():
                optimizer.step()

        def configure_optimizers(self):
            return [optim.Adam([weight]) for weight in self.parameters()]

    module = Pair()
    with pytest.raises(RelitError, match=r"from step 2 .* 10 steps in a row"):
        fit(tmp_path, module=module, max_steps=100)
    assert module.layers[1].bias == Line().layers[1].bias
    assert not module.layers[1].weight.equal(Line().layers[1].weight)


def test_finding_the_loss_scale_is_no_failure_but_a_nan_loss_is(tmp_path, caplog):
    line = partial(Line, optim.AdamW)
    fit(tmp_path / "early", module=line(), max_steps=12, **half_precision(init_scale=2.0**40))
    assert metric_rows(tmp_path / "early")[-1]["skipped_steps"] == "12.0"
    assert "skipped step" not in caplog.text
    with pytest.raises(RelitError, match="from step 3 "):
        fit(tmp_path / "nan", module=line(nan_at=range(3, 99)), max_steps=30, **half_precision())
    # The scale is 4, 2 and then 1, at which lowering it can no longer be the remedy.
    with pytest.raises(RelitError, match="from step 3 "):
        options = half_precision(init_scale=4)
        fit(tmp_path / "inf", Spoil(*range(99)), module=line(), max_steps=30, **options)


@pytest.mark.parametrize(
    "saver",
    [
        None,
        EpochWeights(),
        ModelCheckpoint(every_n_train_steps=12),
        ModelCheckpoint(every_n_train_steps=12, save_weights_only=True, save_on_exception=True),
    ],
)
def test_non_finite_weights_are_never_written(saver, tmp_path):
    class Ruin(Callback):
        def on_train_batch_end(self, trainer, pl_module, *arguments):
            if trainer.global_step == 12:
                pl_module.layers[1].bias.data.fill_(math.inf)

    options = {"enable_checkpointing": isinstance(saver, ModelCheckpoint), "max_steps": 12}
    with pytest.raises(RelitError, match=r"the weight layers\.1\.bias is not finite"):
        fit(tmp_path, Ruin(), *filter(None, [saver]), save_every=8, **options)
    written = [
        path.name for path in tmp_path.rglob("*") if path.suffix in (".ckpt", ".safetensors")
    ]
    assert written == ["resume-00000008.ckpt"]


def test_a_diverged_checkpoint_from_elsewhere_is_not_exported(tmp_path):
    torch.save({"state_dict": {"bias": torch.tensor([1, math.nan])}}, tmp_path / "old.ckpt")
    with pytest.raises(RelitError, match="bias holds NaN"):
        export_checkpoint(tmp_path / "old.ckpt", tmp_path / "model")
    assert not (tmp_path / "model").exists()


def fit_task(root, *callbacks, nan_at=(3, 4), log_every=2):
    seed_everything(0, verbose=False)
    module = tiny_causal.module(tiny_causal.GPT2, lr=1e-2)

    def spoil(layer, inputs, output):
        return output * math.nan if layer.training and module.global_step + 1 in nan_at else output

    module.model.transformer.ln_f.register_forward_hook(spoil)
    records = [{"text": text} for text in tiny_causal.texts(12)]
    data = CausalLMDataModule(records, records[:2], batch_size=1)
    options = {"max_epochs": 1, "accumulate_grad_batches": 2, "log_every_n_steps": log_every}
    trainer = quiet_trainer(
        *callbacks, default_root_dir=root, logger=MetricsLogger(root), **options
    )
    return relit.fit(trainer, module, data)


def test_a_tasks_means_leave_skipped_steps_out(tmp_path):
    results = fit_task(tmp_path, log_every=1)
    rows = metric_rows(tmp_path)
    assert [bool(row["loss_aggr"]) for row in rows] == [True, True, False, False, True, True]
    assert [row["skipped_steps"] for row in rows] == ["", "", "1.0", "2.0", "2.0", "2.0"]
    losses = [float(row["loss"]) for row in rows if row["loss"]]
    assert min(losses) < results["train_loss"] < max(losses)
    assert results["train_skipped_steps"] == 2
    assert "nan" not in (tmp_path / "metrics.csv").read_text()


@pytest.mark.slow
def test_skipping_resumes_exactly(tmp_path):
    fit_task(tmp_path / "unbroken")
    for step in (2, 3, 4, 5):
        with pytest.raises(SystemExit):
            fit_task(tmp_path / "broken", SignalAt(step=step))
    fit_task(tmp_path / "broken")
    assert run_state(tmp_path / "broken") == run_state(tmp_path / "unbroken")


def test_a_streams_examples_are_named_by_shard_and_row(tmp_path):
    texts = tiny_causal.texts(6)
    for shard in range(2):
        write_jsonl(tmp_path / f"part-{shard}.jsonl", [{"text": text} for text in texts[shard::2]])
    folders = {"cache_dir": tmp_path / "cache", "shard_cache_dir": tmp_path / "shards"}
    data = CausalLMDataModule(f"{tmp_path}/part-*.jsonl", streaming=True, batch_size=1, **folders)
    seen = []

    class Watch(Spoil):
        def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
            seen.append(batch["input_ids"][0].tolist())

    trainer = quiet_trainer(Requeue(), Watch(6), default_root_dir=tmp_path / "run", max_epochs=1)
    with pytest.raises(RelitError) as failure:
        trainer.fit(tiny_causal.module(), data)
    row, shard = map(int, re.search(r"examples (\d) of .*part-(\d)", str(failure.value)).groups())
    words = [token for token in seen[-1] if token != tiny_causal.EOS]
    assert words == tiny_causal.ids_of(texts[shard::2][row])


def test_a_score_that_is_not_finite_is_null_in_the_results(tmp_path, capsys):
    class Unscorable(Line):
        def train_dataloader(self):
            return ResumableLoader(POINTS, 12)

        test_dataloader = train_dataloader

        def test_step(self, batch, batch_idx):
            self.log_dict({"nan": math.nan, "infinite": math.inf})

    relit.fit(quiet_trainer(default_root_dir=tmp_path, max_epochs=1), Unscorable())
    for name in ("test", "all"):
        text = (tmp_path / f"{name}_results.json").read_text()
        results = json.loads(text, parse_constant=pytest.fail)
        assert results["test_nan"] is results["test_infinite"] is None
    status.main([str(tmp_path)])
    assert re.search("test_nan +not finite", capsys.readouterr().out)


def on_ranks(root):
    for name, optimizer in {"fused": FUSED, "plain": optim.AdamW}.items():
        states, spoil = States(), Spoil(3, 5, 6, rank=1)
        with pytest.raises(
            RelitError, match=r"step 5 \(epoch 0, batch 4: examples (\d+, ){3}\d+\)"
        ):
            fit(root / name, spoil, states, module=Line(optimizer), **processes.layout())
        assert_equal(states.after[3], states.after[2])
        assert not states.after[4][0]["layers.1.bias"].equal(states.after[3][0]["layers.1.bias"])


@pytest.mark.slow
def test_all_ranks_skip_and_fail_together(tmp_path):
    processes.run(on_ranks, tmp_path, ranks=2)


def costs_on_a_gpu(root):
    from tests.support import pretend_gpu

    class Costs(Callback):
        def on_train_batch_end(self, trainer, *arguments):
            seen.append((pretend_gpu.ops.total(), pretend_gpu.syncs.total()))

    costs, weights = [], []
    for callbacks in ([], [Requeue()]):
        seen, module = [], tiny_causal.module()
        data = CausalLMDataModule([{"text": text} for text in tiny_causal.texts(16)], batch_size=2)
        options = {"accelerator": "cuda", "devices": 1, "max_epochs": 1, "gradient_clip_val": 1.0}
        with pretend_gpu.active():
            quiet_trainer(*callbacks, Costs(), Spoil(7), default_root_dir=root, **options).fit(
                module, data
            )
        costs.append([(after - before) / 4 for before, after in zip(seen[1], seen[5], strict=True)])
        weights.append(all(weight.isfinite().all() for weight in module.parameters()))
    return costs, weights


@pytest.mark.slow
def test_the_guard_adds_no_wait_for_the_device_and_few_operators(tmp_path):
    (unguarded, guarded), finite = processes.run(costs_on_a_gpu, tmp_path)[0]
    assert finite == [False, True]
    assert guarded[1] == unguarded[1] == 0
    assert guarded[0] - unguarded[0] <= 4
