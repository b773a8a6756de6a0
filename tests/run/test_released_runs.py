"""Runs that relit 0.1.0 made still open and resume. tests/data/README.md describes them."""

import json
import shutil
import tarfile
from itertools import chain
from pathlib import Path

import pytest
from safetensors.torch import load_file

from relit import RelitError, lit_modules
from relit.cli import RelitCLI
from relit.commands import status
from relit.run.directory import RunDirectory
from relit.workflow import exporting
from tests.conftest import ROOT
from tests.support.resuming import TIMINGS, metric_rows

MODULES = {
    "qa": "QAModule",
    "seq2seq": "Seq2SeqModule",
    "causal": "CausalLMModule",
    "classifier": "PixelClassifierModule",
    "stream": "CausalLMModule",
}


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(ROOT / "tests/data/released_runs.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(params=MODULES)
def task(request, unpacked, tmp_path, monkeypatch):
    """The working directory becomes a copy of the task's folder."""
    monkeypatch.chdir(shutil.copytree(unpacked / request.param, tmp_path / "task"))
    monkeypatch.setattr("sys.argv", ["relit"])
    return request.param


def command(name, *options):
    RelitCLI([name, "--config=run/config.yaml", *options])


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name[0] != ".")
    return {path.relative_to(folder): path.read_bytes() for path in files}


def assert_close_to_released(now, released):
    """To rounding, as CPUs differ. Today's code may report more."""
    expected = {n: float(v) for n, v in released.items() if v != "" and not n.endswith(TIMINGS)}
    assert {name: float(now[name]) for name in expected} == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_released_results(task, caplog):
    Path("stopped").rename("run")
    command("fit")
    assert "resuming at step 4, restart 1" in caplog.text
    for now, released in zip(metric_rows("run"), metric_rows("finished"), strict=True):
        assert_close_to_released(now, released)
    results = (json.loads(Path(run, "all_results.json").read_text()) for run in ("run", "finished"))
    assert_close_to_released(*results)
    assert contents("run").keys() - {Path("curves.png")} >= {
        name for name in contents("finished") if name.name != "curves.png"
    }


@pytest.mark.slow
@pytest.mark.parametrize("task", ["causal", "stream"], indirect=True)
def test_a_released_run_is_never_balanced_but_a_new_one_is(task, monkeypatch):
    def trained(*options):
        seen = []
        monkeypatch.setattr(
            lit_modules.CausalLMModule,
            "on_train_batch_start",
            lambda module, batch, number: seen.append(batch["index"]),
        )
        command("fit", *options)
        return seen

    shutil.copytree("stopped", "run")
    whole = [*chain(*trained("--trainer.max_epochs=4"))]
    shutil.rmtree("run")
    Path("stopped").rename("run")
    halved = ["--data.batch_size=2", "--trainer.accumulate_grad_batches=2"]
    # The second resume is from a checkpoint of today's, and makes a new loader for its epoch.
    again = ["--trainer.max_epochs=4", "--trainer.reload_dataloaders_every_n_epochs=1"]
    assert [*chain(*trained(*halved), *trained(*halved, *again))] == whole
    new = [*chain(*trained(*halved, *again, "--start_over"))][-len(whole) :]
    assert new != whole and sorted(new) == sorted(whole)


@pytest.mark.slow
def test_a_finished_run_says_so_then_evaluates_and_trains_on(task, caplog, capsys):
    shutil.copytree("finished", "run")
    status.main(["run"])
    assert capsys.readouterr().out.split()[:2] == ["state", "finished"]
    command("fit")
    assert "run is finished" in caplog.text and contents("run") == contents("finished")
    with pytest.raises(RelitError, match=r"model.lr was 0.01 and is now 0.5"):
        command("fit", "--model.lr=0.5")
    command("validate")
    scores = (json.loads(Path(run, "eval_results.json").read_text()) for run in ("run", "finished"))
    assert_close_to_released(*scores)
    Path("run/model/README.md").write_text("mine")
    command("fit", "--trainer.max_epochs=3")
    assert json.loads(Path("run/all_results.json").read_text())["train_steps"] == 9
    assert Path("run/model/README.md").read_text() == "mine"


@pytest.mark.parametrize("state", ["stopped", "finished"])
def test_every_file_of_a_run_counts_as_relits_own(task, state):
    run, written = RunDirectory(state), {state / name for name in contents(state)}
    Path(state, "notes.txt").write_text("mine")
    for _ in ("by content", "by the ledger"):
        listed = {path for path in run.files() if path.name[0] != "."}
        assert listed | set(run.checkpoints.glob("resume-*")) == written
        run.adopt()


def test_checkpoints_and_exports_load(task):
    kind = getattr(lit_modules, MODULES[task])
    exported = load_file("finished/model/model.safetensors")
    for module in (
        kind("finished/model"),
        kind("finished/checkpoints/resume-00000006.ckpt"),
        kind.load_from_checkpoint("finished/checkpoints/resume-00000006.ckpt"),
    ):
        weights = module.model.state_dict()
        assert all(weights[name].equal(weight) for name, weight in exported.items())


def test_a_checkpoint_exports_as_the_run_did(task):
    shutil.rmtree("base", ignore_errors=True)
    released = contents("finished/model")
    # QA's run exported its best checkpoint, which does not name the module's class.
    exporting.main(["finished", "finished/model"])
    again = contents("finished/model")
    assert again.keys() == released.keys()
    for name, content in released.items():
        if name.name.endswith("config.json"):
            expected = json.loads(content)
            expected.pop("transformers_version", None)
            assert json.loads(again[name]).items() >= expected.items()
        else:
            assert again[name] == content
