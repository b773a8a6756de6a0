"""`relit sweep`: its grid, its folders, a stand-in for SLURM's commands, and real runs in turn."""

import json
import os
import re
import signal
import sys
from argparse import ArgumentError
from pathlib import Path
from unittest import mock

import pytest
import yaml
from lightning import Callback

from relit import RelitError
from relit.cli import RelitCLI
from relit.commands import status
from relit.experiments.grid import Axis, Setting, parse_seeds
from relit.experiments.points import Point, standing_for_its_config
from relit.workflow import sweeping
from tests.conftest import ROOT
from tests.experiments.support import write_config
from tests.support import processes
from tests.support.resuming import run_state

SBATCH = """#!/bin/bash
[[ $* == *nowhere* ]] && exit 1
printf '%s\\n' "$@" > submitted
echo >> count
echo "Welcome to the cluster"; echo "7$(wc -l < count)"
"""
SQUEUE = "#!/bin/bash\ncat queue\n"


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    """It submits to a pretend sbatch, and gives the folder of each task of the new array."""
    monkeypatch.chdir(tmp_path)
    config = write_config(tmp_path)
    for name, script in (("sbatch", SBATCH), ("squeue", SQUEUE), ("queue", "")):
        Path(name).write_text(script)
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def submit(*arguments):
        Path("submitted").unlink(missing_ok=True)
        sweeping.main([config, *arguments, "--slurm"], os.environ)
        if not Path("submitted").exists():
            return []
        [option] = (line for line in submitted() if line.startswith("--sweep_point="))
        links = sorted(Path(option.partition("=")[2]).parent.iterdir(), key=lambda p: int(p.name))
        return [str(link.resolve().relative_to(tmp_path / "runs")) for link in links]

    return submit


def submitted():
    return Path("submitted").read_text().splitlines()


def config_of(folder):
    return yaml.safe_load(Path("runs", folder, ".relit-point.yaml").read_text())


@pytest.mark.parametrize(
    ("typed", "values"),
    [
        ("1e-5, 3e-5", ["1e-5", "3e-5"]),
        ("org/a,s3://b/c?d=e", ["org/a", "s3://b/c?d=e"]),
        ("[a,b],[c],{x: [1,2], y: ']'}", ["[a,b]", "[c]", "{x: [1,2], y: ']'}"]),
        ("'a, b',\"c,[\",'',it's,that's", ["a, b", "c,[", "", "it's", "that's"]),
    ],
)
def test_commas_part_values_except_in_brackets_and_quotes(typed, values):
    assert Axis.parse(f"data.x={typed}") == Axis("data.x", values)


def test_seeds_are_a_count_or_a_list():
    assert [parse_seeds(text) for text in ("3", "13,42", "42,")] == [[0, 1, 2], [13, 42], [42]]
    for text in ("0", "-1", "1,1", "1,x", "", "1.5"):
        with pytest.raises(RelitError, match="--seeds takes"):
            parse_seeds(text)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("--grid model.lrr=1,2", r"model.lrr=1: .*lrr"),
        ("--grid model.lr=1,fast", "with model.lr=fast: "),
        ("--grid model.lr=1e-5,0.00001", "are the same run"),
        ("--grid model.lr", "--grid takes OPTION=A,B"),
        ("--grid model.lr=1,", "a value is missing"),
        ("--grid data.train=[a,b", "no partner"),
        ("--grid model.lr=1 --grid model.init_args.lr=2", "given twice"),
        ("--grid data.seed=1,2 --seeds 2", "cannot vary them"),
        ("--grid trainer.default_root_dir=a,b", "different run directories"),
        ("--seeds 2 --sbatch --array=0-3", "the sweep makes the array"),
        ("--seeds 2 --trainer.callbacks=ModelCheckpoint --trainer.callbacks.dirpath=x", "share"),
        ("", "needs --grid or --seeds"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(sweep, typed, message):
    with pytest.raises((RelitError, ArgumentError), match=message):
        sweep(*typed.split())
    assert not Path("runs").exists() and not Path("submitted").exists()


def test_an_array_has_each_point_once_however_the_grid_grows(sweep, capsys, caplog):
    first = ("--grid", "model.lr=1e-5,3e-5", "--model.lr=9", "--seeds=2", "--data.batch_size", "2")
    assert sweep(*first, "--dry_run") == [] and not Path("runs").exists()
    assert capsys.readouterr().out.count("to run") == 4
    with pytest.raises(RelitError, match="sbatch gave no job id"):
        sweep(*first, "--sbatch=--partition=nowhere")
    folders = sweep(*first, "--sbatch", "--time=5 --comment='a b'", "--max_parallel=2")
    assert folders == [f"model.lr={lr}/seed={seed}" for seed in "01" for lr in ("1e-5", "3e-5")]
    assert {"--time=5", "--comment=a b", "--array=0-3%2", "--requeue"} <= set(submitted())
    config = config_of(folders[3])
    data = config["data"]["init_args"]
    assert (config["seed_everything"], data["seed"], data["split_seed"]) == (1, 1, 5)
    assert (config["model"]["init_args"]["lr"], data["batch_size"]) == (3e-5, 2)

    Path("queue").write_text("71_0\n71_1\n71_3\n")
    grown = ("--grid", "data.batch_size=2,8", "model.lr=0.00001", "--seeds=2")
    new = [f"data.batch_size=8,model.lr=0.00001/seed={seed}" for seed in "01"]
    assert sweep(*grown) == [new[0], folders[2], new[1]]
    Path("queue").write_text("71_0\n71_1\n71_3\n72_1\n")
    assert sweep(*first, "--trainer.max_epochs=2") == []
    assert "although trainer.max_epochs was 1 and is now 2: 4 runs" in caplog.text
    assert config_of(folders[3]) == config

    status.main(["runs"])
    assert capsys.readouterr().out.endswith("\n2 not started, 4 queued\n")

    Path("queue").unlink()  # Now squeue fails.
    with pytest.raises(RelitError, match="cannot tell which runs are still queued"):
        sweep(*first)


def test_values_that_look_alike_get_folders_of_their_own(sweep):
    Path("runs/data.train=a_b/seed=0").mkdir(parents=True)
    Path("runs/data.train=a_b/seed=0/notes.txt").touch()
    [slash] = sweep("--grid=data.train=a/b")
    listed, again = sweep("--grid=data.train=[a,b],a/b")
    assert again == slash == "data.train=a_b-2/seed=0" and listed == "data.train=a_b-3/seed=0"
    assert config_of(listed)["data"]["init_args"]["train"] == ["a", "b"]


def test_a_points_config_keeps_text_and_its_folder_has_no_credentials(sweep):
    url = "https://me:hunter2@127.0.0.1/a.csv?sig=hunter3"
    [folder] = sweep(f"--grid=data.train={url}", "--data.classes=['1e3', é]")
    assert folder == "data.train=https_127.0.0.1_a.csv_sig/seed=0"
    point = Point(Path("runs", folder))
    data = sweeping._Reader.resolved(Setting({}, point.arguments))["data"]["init_args"]
    assert (data["train"], data["classes"]) == (url, ["1e3", "é"])


def run_task(folder):
    """What an array's task does, in this process."""
    arguments = ["fit", f"--sweep_point=runs/{folder}"]
    with standing_for_its_config(arguments), mock.patch.object(sys, "argv", ["relit"]):
        RelitCLI(arguments)


@pytest.mark.slow
def test_edited_data_is_noticed_and_starting_over_outlasts_the_command(sweep, capsys):
    def tally():
        status.main(["runs"])
        return capsys.readouterr().out.splitlines()[-1]

    first, second = folders = sweep("--seeds=2")
    for folder in folders:
        run_task(folder)
    assert sweep("--seeds=2") == []
    data = Path("train.jsonl")
    data.write_text(data.read_text())
    assert sweep("--seeds=0,") == sweep("--seeds=0,") == [first]
    run_task(first)  # The records are the same.
    assert sweep("--seeds=0,") == []
    with pytest.raises(RelitError, match="sbatch gave no job id"):
        sweep("--seeds=0,", "--start_over", "--sbatch=--partition=nowhere")
    assert tally() == "2 finished"

    data.write_text("".join(data.read_text().splitlines(keepends=True)[4:]))
    assert sweep("--seeds=2") == folders
    with pytest.raises(RelitError, match="holds a different run"):
        run_task(first)

    old = Path("runs", second, "all_results.json").read_text()
    assert sweep("--seeds=2", "--start_over") == folders
    assert tally() == "2 due to start over"
    run_task(first)
    assert sweep("--seeds=2") == [second]  # The array was cancelled before its second task.
    run_task(second)
    assert tally() == "2 finished" and sweep("--seeds=2") == []
    assert Path("runs", second, "previous-1/all_results.json").read_text() == old
    assert len(list(Path("runs").glob("*/previous-*"))) == 2


class Accidents(Callback):
    """Each file in the working directory that is named after an accident causes it once."""

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx == 1 and Path("interrupt").exists():
            Path("interrupt").unlink()
            os.killpg(0, signal.SIGINT)  # As a terminal does, to the sweep and its run.
        elif batch_idx == 1 and module.hparams.lr == 0.02 and Path("kill").exists():
            Path("kill").unlink()
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
def test_runs_in_turn_outlast_failures_and_ctrl_c(tmp_path):
    config = write_config(tmp_path)
    common = (config, f"--trainer.callbacks={__name__}.Accidents")
    where = {"cwd": tmp_path, "env": {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}}

    def sweep(*more, rates="0.02,0.01", code):
        grid = ("--grid", f"model.lr={rates}", "--seeds=1,")
        return processes.relit("sweep", *common, *grid, *more, code=code, **where)

    (tmp_path / "interrupt").touch()
    output = sweep(rates="0.01,0.02", code=130)
    assert "saved runs/model.lr=0.01/seed=1/" in output and "run 2 of 2" not in output
    (tmp_path / "kill").touch()
    output = sweep(code=1)
    assert "model.lr=0.02/seed=1 failed: it was ended by signal 9" in output
    assert "resuming at step" in output and "1 of 2 runs did not finish" in output
    assert "seed_everything 1 " in output and "data.seed 1 " in output and "split_seed 5 " in output
    assert "1 finished\n" in sweep(rates="0.01", code=0)

    seeds = ("--seed_everything=1", "--data.seed=1", "--data.split_seed=5", "--model.lr=0.01")
    processes.relit("fit", *common, *seeds, "--trainer.default_root_dir=alone", **where)
    run = tmp_path / "runs/model.lr=0.01/seed=1"
    assert run_state(run) == run_state(tmp_path / "alone")

    # A higher limit trains on, and an error from before training is kept as the cause.
    grid = ("--grid", "model.pretrained=./gone,bert")
    output = sweep("--trainer.max_epochs=2", rates="0.01", code=0)
    assert json.loads((run / "all_results.json").read_text())["train_steps"] == 10
    output = sweep("--trainer.max_epochs=2", *grid, rates="0.01", code=1)
    assert "1 finished, 1 to run" in output
    table = processes.relit("compare", "runs", **where)
    assert "as failed: runs/model.lr=0.02/seed=1: it was ended" in table
    [printed] = re.findall("relit: error: (.*gone.*)", output)
    assert f"model.pretrained=._gone/seed=1: {printed}\n" in table
