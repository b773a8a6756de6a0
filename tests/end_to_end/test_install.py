"""Installed from a wheel or a git URL, and used outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.conftest import ROOT
from tests.support import tiny_qa

pytestmark = pytest.mark.slow
FOLDERS = ("lit_modules", "datamodules", "callbacks", "configs", "examples", "notebooks")
OWN_CALLBACKS = """
import pathlib, lightning, relit

class Mine(lightning.Callback):
    def on_train_end(self, trainer, pl_module):
        pathlib.Path("ran-with").write_text(relit.callbacks.__file__)
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The tracked files as they are now, committed afresh."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", cwd=ROOT).splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (("init",), ("add", "."), (*identity, "commit", "-m", "Snapshot")):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository)
    return next(folder.glob("*.whl"))  # Built from the sdist, which is so tested too.


def test_the_wheel_holds_exactly_the_tracked_files(wheel, repository):
    tracked = run("git", "ls-files", "relit", *FOLDERS, cwd=repository).splitlines()
    files = [name for name in tracked if not (repository / name).is_symlink()]
    expected = {name if name.startswith("relit/") else f"relit/{name}" for name in files}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_fits_beside_the_users_own_callbacks(source, wheel, repository, tmp_path):
    site, work = tmp_path / "site", tmp_path / "work"
    requirement = wheel if source == "wheel" else f"git+{repository.as_uri()}"
    offline = ("--no-deps", "--no-index", "--no-build-isolation")
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, requirement)
    work.mkdir()
    (work / "callbacks.py").write_text(OWN_CALLBACKS)
    tiny = tiny_qa.save_model(work / "bert", max_position_embeddings=384)
    options = {"cwd": work, "env": os.environ | {"PYTHONPATH": str(site)}}
    wanted = ("qa-demo", "classifier-demo", "notebooks", "examples")
    run(site / "bin/relit", "recipes", *wanted, **options)
    tracked = run("git", "ls-files", "notebooks", "examples", "configs/samples", cwd=repository)
    for name in tracked.splitlines():
        assert (work / name).read_bytes() == (repository / name).read_bytes()
    changes = (f"--model.pretrained={tiny}", "--trainer.max_epochs=1")
    fit = ("fit", "--config=configs/qa-demo.yaml", "--trainer.callbacks+=callbacks.Mine")
    run(site / "bin/relit", *fit, *changes, **options)
    assert (work / "ran-with").read_text() == str(site / "relit/callbacks/__init__.py")
    assert json.loads((work / "runs/qa-demo/all_results.json").read_text())["train_steps"] == 7
