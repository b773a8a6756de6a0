"""The watchdog, on real processes that hang, and on slow ones that it must leave alone."""

import ctypes
import fcntl
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download
from lightning import Callback, Trainer
from lightning.pytorch.strategies import DDPStrategy

import relit
from relit.callbacks import Requeue
from relit.callbacks.resume import lightning_state
from relit.cluster import watchdog
from relit.cluster.attempt import Attempt
from relit.datamodules import BaseDataModule
from relit.run import failure
from relit.run.directory import RunDirectory
from relit.runtime import atomic, progress, signals
from tests.support import processes
from tests.support.own_module import Noisy, Regressor
from tests.support.processes import Job
from tests.support.resuming import wait_for_writing
from tests.support.scontrol import calls, fake_scontrol

pytestmark = pytest.mark.slow
REPORT = "nothing has advanced for"


def slowly(seconds=4):
    for _ in range(10 * seconds):
        time.sleep(0.1)
        yield


def watched(work, hang_seconds=1.5, grace_seconds=None):
    settings = watchdog.Settings(hang_seconds, grace_seconds, signal.SIGUSR1, 75, 0, 1)
    relit.hold_signals()
    with watchdog.watching(settings, Attempt.begin(".")):
        signal.raise_signal(signal.SIGUSR2)  # It means nothing, but ends the monitor's first pause.
        work()


def report_progress():
    for _ in slowly():
        progress.advanced()


def report_in_a_worker():
    worker = multiprocessing.Process(target=report_progress)
    worker.start()
    worker.join()


def write_then_read():
    with atomic.replacing(Path("checkpoint")) as partial, partial.open("wb", buffering=0) as file:
        for _ in slowly(3):
            file.write(b"x")
    with Path("checkpoint").open("rb", buffering=0) as file:
        for _ in slowly(3):
            file.read(1)


def write_in_another_program():
    subprocess.run("for n in $(seq 20); do echo; sleep 0.2; done > shard", shell=True, check=True)


def wait_for_another_jobs_cache():
    Path("cache").mkdir()
    with Path("cache/.lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        # The shell's child is orphaned, so it is no process of this job's. It inherits the lock.
        fill = "(for n in $(seq 20); do touch cache/$n; sleep 0.2; done) &"
        subprocess.run(fill, shell=True, pass_fds=[file.fileno()], check=True)
    with Path("cache/.lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)


class SlowHub(BaseHTTPRequestHandler):
    CHUNK = bytes(2**16)

    def do_HEAD(self):
        self.send_response(200)
        self.send_header("Content-Length", str(40 * len(self.CHUNK)))
        self.send_header("ETag", '"1234"')
        self.send_header("X-Repo-Commit", "a" * 40)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        for _ in slowly():
            self.wfile.write(self.CHUNK)


def download_from_a_hub():
    constants.HF_HUB_OFFLINE, constants.DOWNLOAD_CHUNK_SIZE = False, len(SlowHub.CHUNK)
    server = HTTPServer(("127.0.0.1", 0), SlowHub)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    hf_hub_download("tiny/model", "weights", cache_dir="hub", endpoint=endpoint, token=False)


def test_slow_work_is_no_hang():
    works = (report_progress, report_in_a_worker, write_then_read, write_in_another_program)
    works += (wait_for_another_jobs_cache, download_from_a_hub)
    for work, job in [(work, Job(watched, work)) for work in works]:
        [outcome] = job.wait()
        assert outcome.code == 0 and REPORT not in outcome.output, (work, outcome.output)


def complain_until_reported():
    with Path("debug.log").open("w") as log:
        output = Path("/proc/self/fd/2")
        while REPORT not in subprocess.getoutput(f"cat {output.resolve()}"):
            for stream in (log, sys.stderr):
                print("retrying", file=stream, flush=True)
            time.sleep(0.5)
    time.sleep(4)


def test_outside_slurm_a_hang_is_reported_once_and_left_running():
    [outcome] = Job(watched, complain_until_reported).wait(120)
    assert outcome.code == 0 and outcome.output.count(REPORT) == 1
    assert "in complain_until_reported" in outcome.output


def hold_the_gil():
    libc = ctypes.PyDLL(None)
    while True:  # No Python handler runs either, since the call never returns.
        mutex = ctypes.create_string_buffer(64)
        libc.pthread_mutex_lock(mutex)
        Path("stuck").touch()
        libc.pthread_mutex_lock(mutex)


def signal_when_stuck(job, folder, number):
    processes.wait_for((folder / "stuck").exists, job.processes[0].is_alive)
    os.kill(job.processes[0].pid, number)


@pytest.mark.parametrize(("number", "requeues"), [(signal.SIGUSR1, 1), (signal.SIGTERM, 0)])
def test_a_signal_ends_a_rank_that_holds_the_gil(tmp_path, number, requeues):
    job = Job(watched, hold_the_gil, None, 1, env=fake_scontrol(tmp_path), cwd=tmp_path)
    signal_when_stuck(job, tmp_path, number)
    [outcome] = job.wait(120)
    assert outcome.code == -signal.SIGKILL and len(calls(tmp_path)) == requeues
    assert "1 s after the signal" in outcome.output and "in hold_the_gil" in outcome.output


def hang_beside_wandb():
    import wandb

    settings = wandb.Settings(x_stats_sampling_interval=0.2)
    with wandb.init(mode="offline", settings=settings):
        watched(threading.Event().wait, hang_seconds=3)


def test_wandbs_system_metrics_do_not_hide_a_hang(tmp_path):
    [outcome] = Job(hang_beside_wandb, env=fake_scontrol(tmp_path), cwd=tmp_path).wait(300)
    assert outcome.code == 75 and len(calls(tmp_path)) == 1, outcome.output


def wait_for_a_hung_worker():
    worker = multiprocessing.Process(target=hold_the_gil)
    worker.start()
    worker.join()


def test_a_hung_workers_threads_are_shown_too(tmp_path):
    [outcome] = Job(watched, wait_for_a_hung_worker, env=fake_scontrol(tmp_path)).wait(120)
    assert outcome.code == 75 and len(calls(tmp_path)) == 1
    assert "in hold_the_gil" in outcome.output.partition("Those of its worker")[2]


def signal_a_fork_then_rest():
    worker = multiprocessing.Process(target=signal.raise_signal, args=(signal.SIGTERM,))
    worker.start()
    worker.join()
    time.sleep(4)


def test_a_forks_signal_is_not_the_ranks():
    [outcome] = Job(watched, signal_a_fork_then_rest, None, 0.5).wait(120)
    assert outcome.code == 0 and REPORT not in outcome.output


def work_until_requeued():
    signal.raise_signal(signal.SIGUSR1)
    while not calls(Path()):
        report_progress()


def test_work_that_outlasts_the_warning_is_requeued_before_the_time_limit(tmp_path):
    env = fake_scontrol(tmp_path, shown="JobState=RUNNING RunTime=00:59:48 TimeLimit=01:00:00")
    [outcome] = Job(watched, work_until_requeued, None, 5, env=env, cwd=tmp_path).wait(120)
    assert outcome.code == 0 and "the time limit is near" in outcome.output
    assert len(calls(tmp_path)) == 1 and REPORT not in outcome.output


class At(Callback):
    def __init__(self, work, rank):
        self.work, self.rank = work, rank

    def on_train_batch_end(self, trainer, *arguments):
        if (trainer.global_step, trainer.global_rank) == (3, self.rank):
            wait_for_writing()
            self.work()


def fit(callback, options, call=relit.fit):
    trainer = Trainer(
        default_root_dir="run",
        max_epochs=1,
        callbacks=[Requeue(every_n_steps=2, **options), callback],
        enable_progress_bar=False,
        **processes.layout(),
    )
    call(trainer, Regressor(), datamodule=BaseDataModule(Noisy(20), Noisy(8), batch_size=2))


@pytest.mark.parametrize("hung", [0, 1])
def test_a_hung_rank_is_requeued_once_from_the_last_checkpoint(tmp_path, hung):
    arguments = At(hold_the_gil, hung), {"hang_minutes": 0.1}
    outcomes = Job(fit, *arguments, ranks=2, env=fake_scontrol(tmp_path), cwd=tmp_path).wait(120)
    assert calls(tmp_path) == ["requeue 41 resume-00000002.ckpt"]
    assert "in hold_the_gil" in outcomes[hung].output and REPORT in outcomes[1 - hung].output
    assert all(outcome.code for outcome in outcomes)


class HangsWhileBuilt(Regressor):
    def __init__(self):
        threading.Event().wait()


def test_the_command_watches_the_building_of_the_model(tmp_path):
    options = (f"--model={__name__}.HangsWhileBuilt", "--trainer.callbacks=Requeue")
    options += ("--trainer.callbacks.hang_minutes=0.03", "--trainer.callbacks.exit_code=9")
    output = processes.relit("fit", *options, env=fake_scontrol(tmp_path), code=9)
    assert "in __init__" in output.partition(REPORT)[2] and len(calls(tmp_path)) == 1


def work_for_long():
    for _ in slowly(15):
        progress.advanced()


def fit_with_a_short_default_timeout(*arguments):
    lightning_state.default_pg_timeout = short = timedelta(seconds=10)
    defaults = DDPStrategy.__init__.__defaults__
    DDPStrategy.__init__.__defaults__ = tuple(
        short if isinstance(value, timedelta) else value for value in defaults
    )
    fit(*arguments)


@pytest.mark.parametrize("call", [relit.fit, Trainer.fit], ids=["relit.fit", "Trainer.fit"])
def test_a_rank_may_wait_as_long_as_another_works(tmp_path, call):
    arguments = At(work_for_long, 1), {"hang_minutes": 0.1}, call
    options = {"ranks": 2, "env": fake_scontrol(tmp_path), "cwd": tmp_path}
    for outcome in Job(fit_with_a_short_default_timeout, *arguments, **options).wait(120):
        assert outcome.code == 0 and REPORT not in outcome.output, outcome.output
    assert not (tmp_path / "run" / watchdog.HEARTBEAT_FILE).exists()


class SignalInValidation(Callback):
    def on_validation_batch_end(self, trainer, *arguments):
        if not trainer.sanity_checking:
            signal.raise_signal(signal.SIGUSR1)


def test_a_validation_longer_than_the_time_limit_ends_the_job(tmp_path):
    options = {"env": fake_scontrol(tmp_path), "cwd": tmp_path}
    off = {"hang_minutes": None, "grace_seconds": None}
    outcomes = [Job(fit, SignalInValidation(), off, **options).wait()[0] for _ in range(3)]
    assert [outcome.code for outcome in outcomes] == [75, 75, 1] and len(calls(tmp_path)) == 2
    run = RunDirectory(tmp_path / "run")
    assert "the time limit 3 times in a row without getting past step 10" in failure.cause(run)
    processes.run(fit, Callback(), off, **options)
    assert run.finished and failure.cause(run) is None


def test_an_error_in_training_is_recorded_and_nothing_is_left_running(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    threads = set(threading.enumerate())
    with pytest.raises(ZeroDivisionError):
        fit(At(lambda: 1 / 0, 0), {})
    assert failure.cause(RunDirectory("run")) == "ZeroDivisionError: division by zero"
    assert "watchdog" not in {thread.name for thread in set(threading.enumerate()) - threads}
    assert signal.set_wakeup_fd(-1) == -1 and not signals.received
