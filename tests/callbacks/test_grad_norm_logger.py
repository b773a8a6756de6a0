import csv
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import FSDPStrategy

from relit import RelitError
from relit.callbacks import GradNormLogger, grad_norm_logger
from tests.support.toy_module import Manual, Toy, batches, quiet_trainer

STILL = partial(torch.optim.SGD, lr=0.0)


def logged(folder, module, *callbacks, count=2, **options):
    """The norms in each logged row, by step."""
    logger = CSVLogger(folder, name="", version="")
    options = {"max_epochs": 1, "log_every_n_steps": 1, "logger": logger} | options
    quiet_trainer(*callbacks, GradNormLogger(), **options).fit(module, batches(count))
    with (folder / "metrics.csv").open() as file:
        return {
            int(row["step"]): {k: float(v) for k, v in row.items() if "grad_norm" in k and v}
            for row in csv.DictReader(file)
        }


def plain_norms(window):
    module = Toy()
    for batch in window:
        (module.training_step(batch, 0) / len(window)).backward()
    return {f"grad_norm_{name}": w.grad.norm().item() for name, w in module.named_parameters()}


def test_norms_follow_accumulation_and_precede_clipping(tmp_path):
    rows = logged(tmp_path, Toy(STILL), count=6, accumulate_grad_batches=3, gradient_clip_val=1e-4)
    data = list(batches(6))
    assert rows == {
        0: pytest.approx(plain_norms(data[:3])),
        1: pytest.approx(plain_norms(data[3:])),
    }


class Unscale(Callback):
    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        trainer.precision_plugin.scaler.unscale_(optimizer)


@pytest.mark.parametrize(("fused", "callbacks"), [(False, []), (True, []), (True, [Unscale()])])
def test_the_loss_scale_is_removed_once(tmp_path, fused, callbacks):
    scaler = torch.amp.GradScaler("cpu", init_scale=256, growth_interval=1)
    module = Toy(partial(torch.optim.AdamW, lr=0.0, fused=fused))
    rows = logged(tmp_path, module, *callbacks, plugins=MixedPrecision("16-mixed", "cpu", scaler))
    assert scaler.get_scale() == 1024
    for step, batch in enumerate(batches(2)):
        assert rows[step] == pytest.approx(plain_norms([batch]), rel=0.02)


def test_only_logged_steps_are_computed(tmp_path, monkeypatch):
    calls, norm = [], grad_norm_logger._norm
    monkeypatch.setattr(grad_norm_logger, "_norm", lambda w: calls.append(w) or norm(w))
    rows = logged(tmp_path, Toy(STILL), count=14, log_every_n_steps=3, accumulate_grad_batches=2)
    data = list(batches(14))
    assert rows == {s: pytest.approx(plain_norms(data[2 * s : 2 * s + 2])) for s in (2, 5)}
    assert len(calls) == 2 * len(rows[2])


def test_frozen_weights_are_left_out_and_unused_ones_are_zero(tmp_path):
    class Skipping(Toy):
        def training_step(self, batch, batch_idx):
            return self.body(batch).sum() if batch_idx else super().training_step(batch, 0)

    module = Skipping()
    module.head.bias.requires_grad_(False)
    rows = logged(tmp_path, module)
    assert "grad_norm_head.bias" not in rows[0]
    assert rows[0]["grad_norm_head.weight"] > rows[1]["grad_norm_head.weight"] == 0


def test_manual_optimisation_with_two_optimisers(tmp_path):
    module = Manual()
    module.make_optimizer = STILL
    rows = logged(tmp_path, module, count=3, log_every_n_steps=3)
    assert rows == {2: pytest.approx(plain_norms(list(batches(3))[2:]))}


def test_sharded_parameters_are_refused():
    with pytest.raises(RelitError, match="FSDPStrategy splits parameters"):
        GradNormLogger().on_fit_start(SimpleNamespace(strategy=FSDPStrategy()), Toy())


def test_sparse_gradients(tmp_path):
    module = Toy(STILL)
    module.body[0].sparse = True
    rows = logged(tmp_path, module, count=9, accumulate_grad_batches=9)
    assert rows[0] == pytest.approx(plain_norms(list(batches(9))), rel=1e-5)
