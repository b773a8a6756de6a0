"""Fresh processes under real launchers: torchrun and Lightning's own."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import processes, tiny_qa
from tests.support.processes import wait_for
from tests.support.resuming import metric_rows, run_state

pytestmark = pytest.mark.slow
BIN = Path(sys.executable).parent
OPTIONS = {"max_epochs": 3, "callbacks": [{"class_path": "FreezeEmbeddings"}]}

# Holds rank zero at a step until the signal from outside has come, so that the test is no race.
PAUSE = """
import os, pathlib, time, lightning, relit.runtime.signals

class Pause(lightning.Callback):
    def on_train_batch_end(self, trainer, *arguments):
        mark = pathlib.Path(f"paused-{trainer.global_step}")
        if trainer.is_global_zero and trainer.global_step in (2, 4) and not mark.exists():
            mark.write_text(str(os.getpid()))
            deadline = time.monotonic() + 300
            while not relit.runtime.signals.received and time.monotonic() < deadline:
                time.sleep(0.05)
"""


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    processes.relit("fit", *tiny_qa.write_config(folder, trainer=OPTIONS), ranks=2)
    return run_state(folder / "run")


@pytest.fixture
def arguments(tmp_path):
    (tmp_path / "pause.py").write_text(PAUSE)
    config = tiny_qa.write_config(tmp_path, data={"num_workers": 1}, trainer=OPTIONS)
    return [*map(str, config), "--trainer.callbacks+=pause.Pause"]


def environment(**more):
    return os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}", "GLOO_SOCKET_IFNAME": "lo"} | more


def paused_pid(folder, step, alive):
    mark = folder / f"paused-{step}"
    wait_for(lambda: mark.exists() and mark.read_text(), alive)
    return int(mark.read_text())


def test_two_nodes_under_torchrun(arguments, tmp_path, unbroken):
    def nodes():
        group = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={processes.free_port()}"]
        fit = ["-m", "relit", "fit", *arguments, "--trainer.num_nodes=2", "--trainer.devices=1"]
        return [
            subprocess.Popen(
                [BIN / "torchrun", *group, f"--node-rank={node}", *fit],
                env=environment(RELIT_CACHE=str(tmp_path / f"cache-{node}")),
                cwd=tmp_path,
            )
            for node in (0, 1)
        ]

    (tmp_path / "paused-4").touch()
    first = nodes()
    os.kill(paused_pid(tmp_path, 2, lambda: first[0].poll() is None), signal.SIGUSR1)
    assert all(node.wait(600) for node in first) and len(metric_rows(tmp_path / "run")) == 2
    assert [node.wait(600) for node in nodes()] == [0, 0]
    assert run_state(tmp_path / "run") == unbroken


def test_lightnings_own_launcher_and_a_signal_during_start_up(arguments, tmp_path, unbroken):
    def handles_sigusr1():
        status = Path(f"/proc/{job.pid}/status").read_text()
        return int(status.split("SigCgt:")[1].split()[0], 16) >> (signal.SIGUSR1 - 1) & 1

    command = [BIN / "relit", "fit", *arguments, "--trainer.devices=2"]
    job = subprocess.Popen(command, env=environment(), cwd=tmp_path)
    wait_for(handles_sigusr1, lambda: job.poll() is None)
    assert "libtorch_python" not in Path(f"/proc/{job.pid}/maps").read_text()
    job.send_signal(signal.SIGUSR1)
    assert job.wait(600) == 75
    for step in (2, 4):
        (tmp_path / f"paused-{step}").touch()
    processes.relit("fit", *arguments, ranks=2, cwd=tmp_path)
    assert run_state(tmp_path / "run") == unbroken
