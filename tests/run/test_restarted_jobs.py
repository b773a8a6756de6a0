"""A job starts over once, although SLURM and torchrun repeat its command, flag and all."""

import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.conftest import ROOT
from tests.run.test_own_files import fit, stop
from tests.support import processes
from tests.support.resuming import SignalAt


@pytest.fixture
def starts_over(tmp_path, monkeypatch):
    """Train two steps with the flag under these variables, and say whether they were the first."""

    def start(parent=1, **variables):
        earlier = len(list(tmp_path.glob("previous-*")))
        seen = SignalAt(tick=2, signal="SIGTERM")
        with monkeypatch.context() as patch, pytest.raises(SystemExit, match="75"):
            patch.setattr("relit.cluster.slurm.job_id", lambda: None)
            patch.setattr("os.getppid", lambda: parent)
            for name, value in variables.items():
                patch.setenv(name, str(value))
            fit(tmp_path, seen, start_over=True, num_sanity_val_steps=0, max_epochs=9)
        has_moved = len(list(tmp_path.glob("previous-*"))) > earlier
        assert has_moved == (seen.batches[:1] == [(0, 0)])
        return has_moved

    stop(tmp_path, 1, lr=0.3)
    return start


def test_a_requeue_resumes(starts_over):
    assert starts_over(SLURM_JOB_ID=7)
    assert not starts_over(SLURM_JOB_ID=7, SLURM_RESTART_COUNT=1)
    # This job was preempted before it could start over, and then gives the command twice.
    assert starts_over(SLURM_JOB_ID=8, SLURM_RESTART_COUNT=1)
    assert starts_over(SLURM_JOB_ID=8, SLURM_RESTART_COUNT=1)


def test_a_requeue_resumes_although_the_job_inherited_a_count(starts_over):
    assert starts_over(SLURM_JOB_ID=7, SLURM_RESTART_COUNT=3)
    assert not starts_over(SLURM_JOB_ID=7, SLURM_RESTART_COUNT=1)
    assert starts_over(SLURM_JOB_ID=8, SLURM_RESTART_COUNT=1, SLURM_JOB_START_TIME=100)
    assert not starts_over(SLURM_JOB_ID=8, SLURM_RESTART_COUNT=1, SLURM_JOB_START_TIME=200)


def test_torchrun_starts_over_once_for_each_id(starts_over, caplog):
    assert starts_over(TORCHELASTIC_RUN_ID="a")
    assert not starts_over(TORCHELASTIC_RUN_ID="a", parent=2)  # Rank zero is on a new node.
    assert "has started over already" in caplog.text
    assert starts_over(TORCHELASTIC_RUN_ID="b")
    assert starts_over(TORCHELASTIC_RUN_ID="b", SLURM_JOB_ID=7)
    assert not starts_over(TORCHELASTIC_RUN_ID="c", SLURM_JOB_ID=7, SLURM_RESTART_COUNT=1)


def test_torchrun_with_no_id_starts_over_once_for_each_launch(starts_over):
    assert starts_over(TORCHELASTIC_RUN_ID="none")
    assert not starts_over(TORCHELASTIC_RUN_ID="none")
    assert not starts_over(TORCHELASTIC_RUN_ID="none", TORCHELASTIC_RESTART_COUNT=1, parent=2)
    assert starts_over(TORCHELASTIC_RUN_ID="none", parent=2)


WORKER = """
import os, time
from pathlib import Path

if os.environ["RANK"] == "0":
    from relit.run import directory, starting_over

    run, ranks = directory.RunDirectory("run"), os.environ["WORLD_SIZE"]
    if is_due := starting_over.is_due(run):
        starting_over.move_aside(run)
    Path(f"with-{ranks}").write_text(f"{is_due} {os.environ['TORCHELASTIC_RESTART_COUNT']}")
    time.sleep(600 if ranks == "1" else 0)
"""


@pytest.mark.slow
def test_a_real_torchrun_resumes_when_a_node_joins(tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1:2", "--rdzv-id=job"]
    command += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{processes.free_port()}"]
    command += ["--rdzv-conf=last_call_timeout=5", "--local-addr=127.0.0.1", "worker.py"]
    # With the shared store, torchrun's first node never tells a later one where that store is.
    environment = os.environ | {"PYTHONPATH": str(ROOT), "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with ExitStack() as stack:
        for report in (tmp_path / "with-1", tmp_path / "with-2"):
            node = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, env=environment))
            stack.callback(node.terminate)
            processes.wait_for(
                lambda report=report: report.exists() and report.read_text(),
                lambda node=node: node.poll() in (None, 0),
            )
    assert [(tmp_path / f"with-{ranks}").read_text() for ranks in (1, 2)] == ["True 0", "False 0"]
