"""The best checkpoint is the best one: in the right direction, after a move and after a kill."""

import shutil

import pytest
import yaml
from lightning import Callback, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

import relit
from relit import RelitError
from relit.callbacks import LRSchedule, Requeue
from relit.callbacks.resume.best_checkpoints import SupersededFiles
from relit.datamodules import BaseDataModule, CausalLMDataModule
from relit.metrics.directions import best_mode
from relit.run import checkpoints
from relit.run.directory import RunDirectory
from tests.support import processes, tiny_causal, tiny_qa
from tests.support.own_module import Noisy, Regressor
from tests.support.resuming import SignalAt
from tests.support.toy_module import quiet_trainer


class Scripted(Regressor):
    def __init__(self, scores):
        super().__init__(plateau=False)
        self.hparams.pop("scores", None)
        self.scores = scores

    def validation_step(self, batch, batch_idx):
        self.log("score", float(self.scores[self.current_epoch]))


class Crash(Callback):
    """Ends the run with no save, as a kill would."""

    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *arguments):
        if trainer.global_step == self.step:
            raise SystemExit


def fit(root, scores, *callbacks, folder=None, save_every=None):
    """Two steps an epoch."""
    seed_everything(0, verbose=False)
    saver = ModelCheckpoint(folder and root / folder, "best-{step}", monitor="score")
    options = {"default_root_dir": root, "max_epochs": len(scores), "enable_checkpointing": True}
    trainer = quiet_trainer(saver, Requeue(every_n_steps=save_every), *callbacks, **options)
    data = BaseDataModule(Noisy(4), Noisy(2), batch_size=2)
    relit.fit(trainer, Scripted([*scores, 0]), data, load_best=True)
    return (root / "model" / "model.safetensors").read_bytes()


def bests(root):
    return sorted(path.name for path in root.rglob("best-*"))


@pytest.mark.parametrize("folder", [None, "kept/here"])
@pytest.mark.parametrize("transfer", [shutil.move, shutil.copytree])
@pytest.mark.parametrize(("scores", "best"), [([3, 1, 4, 2], 4), ([3, 2, 1, 4], 6)])
def test_a_moved_or_copied_run_remembers_its_best(scores, best, transfer, folder, tmp_path):
    with pytest.raises(SystemExit):
        fit(tmp_path / "old", scores, SignalAt(step=5), folder=folder)
    transfer(tmp_path / "old", tmp_path / "new")
    exported = fit(tmp_path / "new", scores, folder=folder)
    assert exported == fit(tmp_path / "unbroken", scores, folder=folder)
    assert bests(tmp_path / "new") == [f"best-step={best}.ckpt"]
    assert bests(tmp_path / "old") == ["best-step=4.ckpt"] * (transfer is shutil.copytree)


def test_the_best_that_a_resume_checkpoint_names_outlives_its_successors(tmp_path):
    with pytest.raises(SystemExit):
        fit(tmp_path, [4, 3, 2, 1, 5], Crash(9), save_every=5)
    assert bests(tmp_path) == ["best-step=4.ckpt", "best-step=8.ckpt"]
    # With kernels that are not deterministic, the epochs that run again may score worse.
    fit(tmp_path, [4, 3, 5, 5, 5])
    assert checkpoints.best_checkpoint(RunDirectory(tmp_path)).exists()


def test_a_kill_just_after_a_save_leaves_no_superseded_best_behind(tmp_path, monkeypatch):
    release = SupersededFiles.release

    def killed(*arguments):
        if checkpoints.resume_path(tmp_path / "checkpoints", 6).exists():
            raise SystemExit
        release(*arguments)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(SupersededFiles, "release", killed)
        fit(tmp_path, [3, 2, 4, 4], save_every=3)
    assert bests(tmp_path) == ["best-step=2.ckpt", "best-step=4.ckpt"]
    fit(tmp_path, [3, 2, 4, 4], save_every=3)
    assert bests(tmp_path) == ["best-step=4.ckpt"]


def fit_task(root, *callbacks, **options):
    records = [{"text": text} for text in tiny_causal.texts(5)]
    options = {"default_root_dir": root, "max_epochs": 1, "enable_checkpointing": True} | options
    data = CausalLMDataModule(records, records, batch_size=1)
    return relit.fit(quiet_trainer(*callbacks, **options), tiny_causal.module(), data)


@pytest.mark.parametrize(
    ("callback", "remedy"),
    [
        (ModelCheckpoint(monitor="eval_accuracy"), "max"),
        (ModelCheckpoint(monitor="eval_perplexity", mode="max"), "min"),
        (EarlyStopping("eval_mrr"), "max"),
        (LRSchedule("reduce_lr_on_plateau", monitor="eval_accuracy", mode="min"), "max"),
    ],
)
def test_a_mode_against_the_metric_is_refused(callback, remedy, tmp_path):
    with pytest.raises(RelitError, match=f"set its mode to {remedy}"):
        fit_task(tmp_path, callback)


def test_a_run_that_minimised_a_score_says_so_and_goes_on(tmp_path, monkeypatch, caplog):
    with monkeypatch.context() as patch:  # The first release had no such check.
        patch.setattr("relit.callbacks.resume.best_checkpoints.refuse_wrong_modes", id)
        fit_task(tmp_path, ModelCheckpoint(monitor="eval_accuracy"))
    checkpoints.best_checkpoint(RunDirectory(tmp_path))
    assert "has the lowest eval_accuracy" in caplog.text
    fit_task(tmp_path, ModelCheckpoint(monitor="eval_accuracy", mode="max"), max_epochs=2)
    assert "its best is chosen from step 5 on" in caplog.text
    assert checkpoints.read(checkpoints.best_checkpoint(RunDirectory(tmp_path)))["epoch"] == 1


def test_directions():
    lower = ("loss", "loss_aggr", "eval_text_loss", "eval_perplexity", "eval_hit_limit_percent")
    higher = ("eval_has_answer_f1", "eval_rougeLsum", "eval_mrr_value_name", "eval_matthews")
    assert {best_mode(name) for name in lower} == {"min"}
    assert {best_mode(name) for name in higher} == {"max"}
    assert best_mode("eval_best_f1_threshold") is best_mode("step") is None
    assert LRSchedule("reduce_lr_on_plateau", monitor="eval_f1").mode == "max"


@pytest.mark.slow
def test_a_config_may_leave_the_mode_out(tmp_path):
    saver = {"class_path": "ModelCheckpoint", "init_args": {"monitor": "eval_loss"}}
    config = tiny_qa.write_config(tmp_path, trainer={"callbacks": [saver]}, load_best=True)
    fit = ("fit", *config, "--trainer.callbacks.monitor=eval_f1")
    assert "set its mode to max" in processes.relit(*fit, "--trainer.callbacks.mode=min", code=1)
    processes.relit(*fit)
    stored = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert stored["trainer"]["callbacks"][0]["init_args"]["mode"] == "max"


@pytest.mark.parametrize("log_every", [1, 2])
def test_a_checkpoints_name_is_its_step(log_every, tmp_path):
    saver = ModelCheckpoint(filename="{step}", every_n_train_steps=1, save_top_k=-1)
    fit_task(tmp_path, saver, log_every_n_steps=log_every)
    steps = {p.stem: checkpoints.read(p)["global_step"] for p in tmp_path.rglob("step=*.ckpt")}
    assert steps == {f"step={step}": step for step in range(1, 6)}
