"""The shipped sbatch script on real SLURM, which tests/cluster/local-slurm.sh starts."""

import csv
import json
import os
import re
import shlex
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

from relit.commands import recipes
from tests.conftest import ROOT, require
from tests.support import processes, tiny_classifier, tiny_pixels, tiny_qa
from tests.support.processes import wait_for
from tests.support.resuming import run_state

pytestmark = pytest.mark.slow
SCRIPT = ROOT / "configs/slurm.sbatch"
OPTIONS = {"max_epochs": 2}


class Cluster:
    def __init__(self, conf, folder):
        self.folder, self.jobs = folder, []
        self.env = os.environ | {
            "SLURM_CONF": conf,
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
            "MASTER_ADDR": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
        }

    def __call__(self, *command):
        return subprocess.check_output(command, env=self.env, cwd=self.folder, text=True).strip()

    def submit(self, plan, *options, requeue=None, script=SCRIPT, run="run", more=()):
        callbacks = [
            {"class_path": "tests.cluster.slow_steps.SlowSteps", "init_args": {"plan": plan}}
        ]
        if requeue:
            callbacks.append({"class_path": "Requeue", "init_args": requeue})
        arguments = [
            *tiny_qa.write_config(self.folder, data={"num_workers": 1}, trainer=OPTIONS),
            *([] if requeue else [f"--config={ROOT}/configs/overlays/slurm.yaml"]),
            f"--trainer.callbacks+={json.dumps(callbacks)}",
            f"--trainer.default_root_dir={self.folder / run}",
            *more,
        ]
        job = self("sbatch", "--parsable", "--cpus-per-task=1", *options, script, *arguments)
        self.jobs.append(job)
        return job

    def show(self, job, *names):
        fields = dict(re.findall(r"(\w+)=(\S*)", self("scontrol", "show", "job", job)))
        return " ".join(fields[name] for name in names)

    def is_queued(self, job):
        return self.show(job, "JobState") in ("PENDING", "RUNNING", "COMPLETING")

    def reach(self, job, start, run="run"):
        """Wait until the job is in the slow step of that start."""
        wait_for((self.folder / f"{run}-start-{start}").exists, lambda: self.is_queued(job), 1)

    def outcome(self, job):
        wait_for(lambda: not self.is_queued(job), interval=1)
        return self.show(job, "JobState", "Restarts")

    def preempt(self):
        urgent = ("--partition=urgent", "--exclusive", "--output=/dev/null", "--wrap=true")
        self.jobs.append(self("sbatch", "--parsable", *urgent))

    def log(self, job):
        return (self.folder / f"relit-{self.show(job, 'JobId')}.log").read_text()

    def resumed_steps(self, job):
        return [int(step) for step in re.findall(r"resuming at step (\d+)", self.log(job))]


@pytest.fixture
def slurm(tmp_path):
    conf = os.environ.get("RELIT_TEST_SLURM_CONF")
    require(conf, "RELIT_TEST_SLURM_CONF names no test cluster")
    cluster = Cluster(conf, tmp_path)
    yield cluster
    cluster("scancel", "--quiet", *cluster.jobs)
    for log in tmp_path.glob("*.log"):
        print(log.name, log.read_text())


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    states = {}

    def state(ranks):
        if ranks not in states:
            folder = tmp_path_factory.mktemp("unbroken")
            processes.relit("fit", *tiny_qa.write_config(folder, trainer=OPTIONS), ranks=ranks)
            states[ranks] = run_state(folder / "run")
        return states[ranks]

    return state


def test_a_preemption_with_grace_time_the_time_limit_and_a_hung_rank(slurm, unbroken):
    options = ("--partition=grace", "--ntasks-per-node=2")
    job = slurm.submit(["wait", "wait", "hang"], *options, requeue={"grace_seconds": 8})
    slurm.reach(job, 0)
    slurm("scancel", "--batch", "--signal=TERM", job)  # srun would answer it with SIGKILL.
    slurm.preempt()

    slurm.reach(job, 1)
    hours, minutes, _ = map(int, slurm.show(job, "RunTime").split(":"))
    slurm("scontrol", "update", f"JobId={job}", f"TimeLimit={60 * hours + minutes + 3}")
    wait_for(lambda: slurm.show(job, "Restarts") == "2", lambda: slurm.is_queued(job), 1)
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=60")

    slurm.reach(job, 2)
    slurm("scancel", "--batch", "--signal=USR1", job)  # The script passes it on.
    assert slurm.outcome(job) == "COMPLETED 3" and slurm.resumed_steps(job) == [1, 2, 2]
    assert "in hang" in slurm.log(job) and "The threads of rank 1" in slurm.log(job)
    assert run_state(slurm.folder / "run") == unbroken(ranks=2)


def test_array_tasks_are_preempted_requeued_and_cancelled_singly(slurm, unbroken):
    # Every requeue repeats --start_over, and must still resume.
    options = {"run": "run${SLURM_ARRAY_TASK_ID}", "more": ["--start_over"]}
    array = slurm.submit(["wait", "wait"], "--array=0-1", **options)
    # The last task has the array's own id, so requeueing it by that id would take both.
    first, last = f"{array}_0", f"{array}_1"
    for start in (0, 1):
        slurm.reach(first, start, "run0")
        slurm.reach(last, start, "run1")
        if start == 0:
            slurm.preempt()
    slurm("scancel", "--signal=USR1", last)
    assert slurm.outcome(last) == "COMPLETED 2" and slurm.resumed_steps(last) == [1, 2]
    assert run_state(slurm.folder / "run1") == unbroken(ranks=1)

    slurm("scancel", "--signal=USR1", first)
    slurm("scancel", first)
    assert slurm.outcome(first) == "CANCELLED 1" and "stopped by a signal" in slurm.log(first)
    assert (slurm.folder / "run0/checkpoints/resume-00000002.ckpt").exists()


def test_scancel_during_grace_time_ends_the_job(slurm):
    job = slurm.submit(["wait"], "--partition=grace")
    slurm.reach(job, 0)
    slurm.preempt()
    wait_for(lambda: slurm.show(job, "PreemptTime") != "None")
    slurm("scancel", job)
    assert slurm.outcome(job) == "CANCELLED 0" and "stopped by a signal" in slurm.log(job)
    assert (slurm.folder / "run/checkpoints/resume-00000001.ckpt").exists()


def test_srun_torchrun_as_the_manual_has_it(slurm, unbroken):
    [command] = re.findall(r"```bash\n(srun .*?)```", (ROOT / "docs/slurm.md").read_text(), re.S)
    command = command.replace("=4", "=2").replace(":29400", f":{processes.free_port()}")
    script = slurm.folder / "torchrun.sbatch"
    script.write_text(re.sub(r"(?sm)^srun .*?&\n", lambda _: command, SCRIPT.read_text()))
    job = slurm.submit(["wait"], script=script)
    slurm.reach(job, 0)
    slurm("scancel", "--signal=USR1", job)
    assert slurm.outcome(job) == "COMPLETED 1" and slurm.resumed_steps(job) == [1]
    assert "death signal" in slurm.log(job)  # It is torchrun's line.
    assert run_state(slurm.folder / "run") == unbroken(ranks=2)


def test_three_hangs_in_a_row_end_the_job(slurm):
    job = slurm.submit(["hang"] * 9, requeue={"hang_minutes": 0.2})
    assert slurm.outcome(job) == "FAILED 2" and slurm.log(job).count("in hang\n") == 3
    assert f"relit: error: job {job} met a hang 3 times in a row" in slurm.log(job)
    status = slurm("relit", "status", "run")
    assert re.match(r"state +failed\ncause +job \d+ met a hang", status)


def test_the_manuals_sweep_is_preempted_and_ends_in_one_table(slurm, monkeypatch):
    page = (ROOT / "docs/experiments.md").read_text().partition("## The screenshot paper")[2]
    monkeypatch.chdir(slurm.folder)
    recipes.main(["classifier-demo"])
    text = Path("configs/classifier-demo.yaml")
    bert = tiny_classifier.save("bert", tiny_classifier.network(dropout=True))
    text.write_text(re.sub("pretrained: .*", f"pretrained: {bert}", text.read_text()))
    Path("pixel.yaml").write_text(re.findall(r"```yaml\n(.*?)```", page, re.S)[0])
    tiny_pixels.mae().model.save_pretrained("runs/pixel-demo/model")
    [typed] = re.findall(r"```bash\nrelit (sweep .*?)```", page, re.S)
    # Tasks 0 and 2 are the first of each classifier.
    plan = {"plan": ["wait"], "tasks": [0, 2]}
    waiting = {"class_path": "tests.cluster.slow_steps.SlowSteps", "init_args": plan}
    command = [*shlex.split(typed.replace("\\\n", "")), "--trainer.max_epochs=1"]
    command.append(f"--trainer.callbacks+={json.dumps(waiting)}")
    where = {"cwd": slurm.folder, "env": slurm.env}

    [array] = re.findall(r"submitted job array (\d+)", processes.relit(*command, **where))
    slurm.jobs.append(array)
    preempted = [f"config={name},model.lr=1e-4/seed=0" for name in ("classifier-demo", "pixel")]
    for task, run in zip(plan["tasks"], preempted, strict=True):
        slurm.reach(f"{array}_{task}", 0, f"runs/protocol/{run}")
    assert "12 runs: 1 finished, 11 queued or running\n" in processes.relit(*command, **where)
    slurm.preempt()
    wait_for(lambda: not slurm("squeue", "--noheader", f"--jobs={array}"), interval=1)
    assert "12 runs: 12 finished\n" in processes.relit(*command, **where)

    for number, run in enumerate(Path("runs/protocol", name) for name in preempted):
        assert "resuming at step 1" in (run / "slurm.log").read_text()
        alone = (f"--config={run}/config.yaml", f"--trainer.default_root_dir=alone{number}")
        processes.relit("fit", *alone, cwd=slurm.folder, env={"SLURM_ARRAY_TASK_ID": "1"})
        assert run_state(run) == run_state(Path(f"alone{number}"))

    table = slurm("relit", "compare", "runs/protocol", "--per", "model", "--csv", "-")
    rows = list(csv.DictReader(table.splitlines()))
    assert [(row["model"], row["model.lr"], row["seeds"]) for row in rows] == [
        (f"{kind}ClassifierModule", lr, "0 1 2")
        for kind in ("Pixel", "Text")
        for lr in ("0.0001", "0.0003")
    ]
    held_out = set()
    for row in rows:
        runs = list(map(Path, row["folders"].split(";")))
        losses = [json.loads((run / "test_results.json").read_text())["test_loss"] for run in runs]
        assert float(row["test_loss_std"]) == statistics.stdev(losses) > 0
        scores = [float(r["eval_accuracy_mean"]) for r in rows if r["model"] == row["model"]]
        assert bool(row["best_by"]) == (float(row["eval_accuracy_mean"]) == max(scores))
        for run in runs:
            lines = (run / "test/predictions.jsonl").read_text().splitlines()
            held_out.add(tuple(json.loads(line)["id"] for line in lines))
    assert len(held_out) == 1
