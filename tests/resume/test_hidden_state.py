"""Resuming with state that lies outside a checkpoint: swapped weights and pending gradients."""

import pytest
import torch
from lightning import Callback, seed_everything
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint

import relit
from relit.callbacks import Requeue
from relit.callbacks.resume.metrics_logger import MetricsLogger
from relit.datamodules import BaseDataModule
from relit.run import checkpoints
from tests.support.own_module import Noisy, Regressor
from tests.support.resuming import SignalAt, run_state
from tests.support.toy_module import quiet_trainer


def fit(root, module, *callbacks, load_best=False, **options):
    seed_everything(0, verbose=False)
    options = {"max_epochs": 2, "logger": MetricsLogger(root), "default_root_dir": root} | options
    trainer = quiet_trainer(Requeue(), *callbacks, enable_checkpointing=load_best, **options)
    data = BaseDataModule(Noisy(12), Noisy(4), batch_size=2)
    return relit.fit(trainer, module(), data, load_best=load_best)


def stop_and_resume(root, module, callbacks, signal, **options):
    """The checkpoint of the stop, once the resumed run has ended like an unbroken one."""
    options["num_sanity_val_steps"] = 0
    fit(root / "unbroken", module, *callbacks(), **options)
    with pytest.raises(SystemExit, match="75"):
        fit(root / "broken", module, *callbacks(), signal, **options)
    (path,) = checkpoints.resume_checkpoints(root / "broken/checkpoints")
    saved = checkpoints.read(path, lazy=False)[checkpoints.RESUME_KEY]
    fit(root / "broken", module, *callbacks(), **options)
    assert run_state(root / "broken") == run_state(root / "unbroken")
    return saved


class WithConstants(Regressor):
    def __init__(self):
        super().__init__()
        self.register_buffer("positions", torch.arange(100), persistent=False)

    def forward(self, tokens):
        assert self.positions.tolist() == list(range(100))
        return super().forward(tokens)


class OwnSwap(Callback):
    def on_validation_start(self, trainer, pl_module):
        pl_module.embedding.weight.data *= 2

    def on_validation_end(self, trainer, pl_module):
        pl_module.embedding.weight.data /= 2


@pytest.mark.parametrize(
    ("swap", "phase"), [(lambda: EMAWeightAveraging(decay=0.9), "validation"), (OwnSwap, "step")]
)
def test_a_signal_in_a_validation_with_other_weights(swap, phase, tmp_path):
    signal = SignalAt(tick=7)
    saved = stop_and_resume(tmp_path, WithConstants, lambda: [swap()], signal)
    assert signal.moments[7] == "validation" and saved["loop"]["phase"] == phase


def test_the_best_average_is_scored_and_not_the_last(tmp_path):
    class Weighed(Regressor):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", float(self.current_epoch))
            self.log("weight", self.embedding.weight[0, 0])

    saver = ModelCheckpoint(monitor="val_loss")
    results = fit(tmp_path, Weighed, EMAWeightAveraging(decay=0.5), saver, load_best=True)
    best = checkpoints.read(saver.best_model_path)
    assert best["epoch"] == 0
    assert results["eval_weight"] == pytest.approx(best["state_dict"]["embedding.weight"][0, 0])


def by_hand(*windows, clears_first=False):
    """One optimiser for each window, which steps after that many batches."""

    class ByHand(Regressor):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            optimizers = self.optimizers() if windows[1:] else [self.optimizers()]
            optimizers = list(zip(optimizers, windows, strict=True))
            for optimizer, window in optimizers:
                if clears_first and batch_idx % window == 0:
                    optimizer.zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            for optimizer, window in optimizers:
                if (batch_idx + 1) % window == 0:
                    optimizer.step()
                    if not clears_first:
                        optimizer.zero_grad(set_to_none=False)

        def configure_optimizers(self):
            weights = list(self.parameters())
            return [torch.optim.Adam(weights[n :: len(windows)]) for n in range(len(windows))]

    return ByHand


@pytest.mark.parametrize("clears_first", [False, True])
def test_a_signal_waits_for_a_window_that_is_accumulated_by_hand(clears_first, tmp_path):
    saved = stop_and_resume(tmp_path, by_hand(3, clears_first=clears_first), list, SignalAt(tick=1))
    assert saved["loop"]["batches"] == 3 and saved["gradients"] == [{}]


def test_gradients_that_wait_for_another_optimiser_are_saved(tmp_path):
    saved = stop_and_resume(tmp_path, by_hand(2, 3), list, SignalAt(tick=1))
    assert saved["loop"]["batches"] == 2 and len(saved["gradients"][0]) == 2
