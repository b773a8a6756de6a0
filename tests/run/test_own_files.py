"""relit replaces, moves and deletes nothing that it did not write."""

import json
import os
import resource
import stat
import subprocess
import sys

import pytest
import torch
from lightning import seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

import relit
from relit import RelitError
from relit.callbacks import EpochWeights, Requeue
from relit.datamodules import BaseDataModule
from relit.run.directory import RunDirectory
from relit.run.export import export
from relit.run.ledger import LEDGER_FILE
from tests.conftest import ROOT
from tests.support import processes, tiny_qa
from tests.support.own_module import Noisy, Regressor
from tests.support.resuming import SignalAt, run_state
from tests.support.toy_module import quiet_trainer


def parts(root, *callbacks, lr=0.05, **options):
    seed_everything(0, verbose=False)
    defaults = {"max_epochs": 2, "logger": CSVLogger(root), "log_every_n_steps": 1}
    trainer = quiet_trainer(*callbacks, default_root_dir=root, **defaults | options)
    return trainer, Regressor(lr), BaseDataModule(Noisy(7), Noisy(3), Noisy(3), batch_size=2)


def fit(root, *callbacks, start_over=False, ckpt_path=None, **options):
    given = parts(root, EpochWeights(), *callbacks, **options)
    return relit.fit(*given, start_over=start_over, ckpt_path=ckpt_path)


def stop(root, step, *callbacks, **options):
    with pytest.raises(SystemExit, match="75"):
        fit(root, SignalAt(step=step), *callbacks, **options)


def put(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("mine")


def intact(root, *names):
    return all((root / name).read_text() == "mine" for name in names)


WRITTEN_BY_ANY_FIT = [
    *("all_results.json", "progress.json", "metrics.csv", ".lock", "checkpoints/resume-3.ckpt")
]
WRITTEN_BY_RELIT_FIT = [
    *("model/model.safetensors", "model/__init__.py", "model", "epochs/2/notes.txt", "run.json"),
    *("curves.png", "train_results.json", "eval_results.json", "test_results.json"),
    "attempts.jsonl",
]


@pytest.mark.parametrize("name", WRITTEN_BY_ANY_FIT + WRITTEN_BY_RELIT_FIT)
@pytest.mark.parametrize("start_over", [False, True])
def test_a_users_file_in_the_way_is_refused_before_training(name, start_over, tmp_path):
    put(tmp_path, name)
    seen = SignalAt()
    with pytest.raises(RelitError, match=f"did not write {tmp_path}/{name.split('/')[0]}"):
        fit(tmp_path, seen, start_over=start_over)
    assert intact(tmp_path, name) and not seen.batches


@pytest.mark.parametrize("name", WRITTEN_BY_ANY_FIT)
def test_a_plain_trainer_is_refused_only_the_names_that_it_writes(name, tmp_path):
    put(tmp_path, name, "model/mine.py", "run.json", "config.yaml")
    trainer, module, data = parts(tmp_path, Requeue())
    with pytest.raises(RelitError, match=f"did not write .*{name}"):
        trainer.fit(module, data)
    assert intact(tmp_path, name)
    (tmp_path / name).unlink()
    trainer, module, data = parts(tmp_path, Requeue())
    trainer.fit(module, data)
    assert trainer.global_step == 8 and intact(tmp_path, "model/mine.py", "run.json", "config.yaml")


@pytest.mark.parametrize("keeps_ledger", [True, False])
def test_a_folder_that_appears_beside_a_stopped_run_is_refused(keeps_ledger, tmp_path):
    stop(tmp_path, 5)
    put(tmp_path, "model/model.safetensors")
    if not keeps_ledger:
        for ledger in tmp_path.rglob(LEDGER_FILE):
            ledger.unlink()
    with pytest.raises(RelitError, match=r"did not write \S+/model,"):
        fit(tmp_path)
    (tmp_path / "model").rename(tmp_path / "mine")
    assert fit(tmp_path)["train_steps"] == 8


def test_a_users_folder_in_place_of_the_export_is_refused(tmp_path):
    fit(tmp_path)
    (tmp_path / "model").rename(tmp_path / "exported")
    put(tmp_path, "model/model.safetensors")
    with pytest.raises(RelitError, match=r"did not write \S+/model,"):
        fit(tmp_path, max_epochs=3)


def test_a_users_files_among_relits_outlast_a_longer_run(tmp_path):
    mine = ("model/README.md", "model/notes/a.txt", "test/test_it.py", ".download.partial")
    fit(tmp_path / "run")
    put(tmp_path / "run", *mine)
    fit(tmp_path / "run", max_epochs=3)
    fit(tmp_path / "unbroken", max_epochs=3)
    assert intact(tmp_path / "run", *mine)
    put(tmp_path / "unbroken", *mine)
    assert run_state(tmp_path / "run") == run_state(tmp_path / "unbroken")


@pytest.mark.slow
def test_a_users_config_in_the_run_directory_trains_and_stays(tmp_path):
    config = tiny_qa.write_config(tmp_path, trainer={"default_root_dir": ".", "max_steps": 1})
    mine = (tmp_path / "config.yaml").read_text()
    processes.relit("fit", *config, cwd=tmp_path)
    processes.relit("fit", *config, "--start_over", "--model.lr=0.5", cwd=tmp_path)
    assert (tmp_path / "config.yaml").read_text() == mine
    assert "lr: 0.5" in (tmp_path / "config.resolved.yaml").read_text()
    assert "lr: 0.01" in (tmp_path / "previous-1/config.resolved.yaml").read_text()


def test_a_hugging_face_output_dir_is_not_a_finished_run(tmp_path):
    theirs = {"epoch": 3.0, "train_loss": 0.1, "train_runtime": 9.0, "train_steps_per_second": 2.0}
    for name in ("all_results.json", "train_results.json"):
        (tmp_path / name).write_text(json.dumps(theirs, indent=4, sort_keys=True))
    with pytest.raises(RelitError, match=r"did not write .*all_results\.json"):
        fit(tmp_path)


def test_an_export_follows_a_link_and_the_umask(tmp_path):
    (tmp_path / "scratch").mkdir()
    (tmp_path / "link").symlink_to("scratch")
    for mask, mode in ((0o022, 0o644), (0o007, 0o660)):
        earlier = os.umask(mask)
        try:
            export(torch.nn.Linear(2, 2), tmp_path / "link")
        finally:
            os.umask(earlier)
        assert stat.S_IMODE((tmp_path / "scratch/model.safetensors").stat().st_mode) == mode
    assert (tmp_path / "link").is_symlink()


# Starting over.


def test_starting_over_moves_the_runs_files_and_only_those(tmp_path):
    root, mine = tmp_path / "run", ("notes.txt", "checkpoints/base.ckpt", "eval/score.py")
    mine += ("model/README.md", "epochs/1/notes.txt")
    fit(root)
    old = run_state(root)
    put(root, *mine)
    fit(root, lr=0.01, start_over=True)
    fit(tmp_path / "fresh", lr=0.01)
    assert intact(root, *mine) and run_state(root / "previous-1") == old
    for name in mine:
        (root / name).unlink()
    (root / "previous-1").rename(tmp_path / "old")
    assert run_state(root) == run_state(tmp_path / "fresh") != old
    assert fit(tmp_path / "old", max_epochs=3)["train_steps"] == 12


def test_a_refused_start_over_leaves_the_old_run_in_place(tmp_path):
    stop(tmp_path, 1)
    put(tmp_path, "model/mine.py")
    with pytest.raises(RelitError, match="did not write"):
        fit(tmp_path, start_over=True)
    assert (tmp_path / "checkpoints/resume-00000001.ckpt").exists()


def test_starting_over_does_not_move_what_the_new_run_reads(tmp_path):
    stop(tmp_path, 1)
    checkpoint = tmp_path / "checkpoints/resume-00000001.ckpt"
    with pytest.raises(RelitError, match="would move ckpt_path"):
        fit(tmp_path, start_over=True, ckpt_path=checkpoint)
    assert checkpoint.exists()


@pytest.mark.slow
def test_the_flag_starts_another_model_over_on_two_ranks_and_is_not_stored(tmp_path):
    config, run = tiny_qa.write_config(tmp_path, trainer={"max_steps": 2}), tmp_path / "run"
    processes.relit("fit", *config)
    wider = f"--model.pretrained={tiny_qa.save_model(tmp_path / 'wider', hidden_size=24)}"
    output = processes.relit("fit", "--start_over", *config, wider, ranks=2)
    assert f"moved the old run to {run}/previous-1" in output
    for folder, size in ((run, 24), (run / "previous-1", 16)):
        assert json.loads((folder / "model/config.json").read_text())["hidden_size"] == size
    assert "start_over" not in (run / "config.yaml").read_text()


@pytest.mark.slow
def test_the_ranks_that_lightning_launches_do_not_start_over_again(tmp_path):
    config, run = tiny_qa.write_config(tmp_path, trainer={"max_steps": 1}), tmp_path / "run"
    processes.relit("fit", *config)
    # Each rank reads this file, which rank zero has moved by then.
    options = [f"--config={run}/config.yaml", "--trainer.devices=2", "--start_over"]
    command = [sys.executable, "-m", "relit", "fit", *options]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(command, env=environment, cwd=ROOT, check=True, timeout=600)
    assert [path.name for path in run.glob("previous-*")] == ["previous-1"]
    for folder, samples in ((run, 8), (run / "previous-1", 4)):
        assert json.loads((folder / "all_results.json").read_text())["train_samples"] == samples


def test_starting_over_begins_a_new_tensorboard_curve(tmp_path):
    for _ in range(2):
        logger = TensorBoardLogger(".", name="tensorboard", version="")
        stop(tmp_path, 1, logger=logger, start_over=True)
    for folder in (tmp_path, tmp_path / "previous-1"):
        assert len(list(folder.glob("tensorboard/events.*"))) == 1


def test_a_trainer_that_has_trained_cannot_start_over(tmp_path):
    given = parts(tmp_path)
    relit.fit(*given)
    with pytest.raises(RelitError, match="needs a new Trainer and a new module"):
        relit.fit(*given, start_over=True)
    assert (tmp_path / "all_results.json").exists()


# Variables in a folder's name.


@pytest.mark.slow
def test_the_command_expands_variables_in_folders_or_refuses(tmp_path):
    trainer = {"default_root_dir": "~/task-${SLURM_ARRAY_TASK_ID}", "max_steps": 1}
    config = tiny_qa.write_config(tmp_path, trainer=trainer, data={"cache_dir": "$HOME/cache"})
    env = {"HOME": str(tmp_path)}
    output = processes.relit("fit", *config, env=env, code=1)
    assert "nothing has filled in ${SLURM_ARRAY_TASK_ID}" in output
    processes.relit("fit", *config, env=env | {"SLURM_ARRAY_TASK_ID": "3"}, cwd=tmp_path)
    assert f"default_root_dir: {tmp_path}/task-3" in (tmp_path / "task-3/config.yaml").read_text()
    assert (tmp_path / "task-3/metrics.csv").exists() and any((tmp_path / "cache").iterdir())
    assert not [path for path in tmp_path.iterdir() if path.name[0] in "~$"]


@pytest.mark.parametrize("name", ["${SLURM_ARRAY_TASK_ID}", "run-$SLURM_JOB_ID/a", "%A_%a"])
def test_python_refuses_a_folder_with_a_placeholder(name, tmp_path):
    with pytest.raises(RelitError, match="nothing has filled in"):
        fit(tmp_path / name)
    assert not any(tmp_path.iterdir())


def test_model_checkpoint_passes_over_a_users_file_and_its_own_move_aside(tmp_path):
    mine = ("checkpoints/best.ckpt", "checkpoints/last.ckpt")
    put(tmp_path, *mine)
    for step in (5, 1):
        saver = ModelCheckpoint(filename="best", monitor="val_loss", save_last=True)
        stop(tmp_path, step, saver, enable_checkpointing=True, start_over=True)
    moved = sorted(path.name for path in (tmp_path / "previous-1/checkpoints").iterdir())
    assert moved == ["best-v1.ckpt", "last-v1.ckpt", "resume-00000005.ckpt"]
    assert intact(tmp_path, *mine)


def lock_on_a_full_disk(root):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
    with RunDirectory(root).owned():
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.slow
def test_a_lock_that_a_full_disk_cut_short_is_not_taken_for_a_users_file(tmp_path):
    processes.run(lock_on_a_full_disk, tmp_path)
    assert fit(tmp_path)["train_steps"] == 8
