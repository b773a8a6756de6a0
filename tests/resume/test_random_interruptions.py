"""Signals from outside at random times. RELIT_TEST_INTERRUPTIONS sets how many to survive."""

import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress

import pytest
from lightning import Callback

from relit.run.directory import RunDirectory
from tests.support import processes, tiny_qa
from tests.support.resuming import run_state

SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGKILL)


class Heartbeat(Callback):
    """Grows a file as the run goes on, so that signals fall inside it on a machine of any speed."""

    def beat(self, trainer, *arguments, **options):
        if trainer.is_global_zero:
            with open("heartbeat", "a") as file:  # noqa: PTH123
                file.write(".")

    setup = on_train_batch_end = on_validation_batch_end = on_test_batch_end = beat
    on_save_checkpoint = on_fit_end = beat


def write_config(folder, ranks):
    folder.mkdir()
    callbacks = [
        {"class_path": "Requeue", "init_args": {"every_n_steps": 2}},
        {"class_path": "MinLRCosine", "init_args": {"warmup_steps": 2}},
        {"class_path": "FreezeEmbeddings", "init_args": {"freeze_epochs": 1.5}},
        {"class_path": "ModelCheckpoint", "init_args": {"monitor": "eval_loss", "save_top_k": 2}},
        {"class_path": "EpochWeights"},
        {"class_path": f"{__name__}.Heartbeat"},
    ]
    trainer = {"max_epochs": 4, "accumulate_grad_batches": 2, "val_check_interval": 4}
    trainer |= {"devices": ranks, "callbacks": callbacks, "log_every_n_steps": 2}
    data = {"batch_size": 2 // ranks, "eval_batch_size": 2, "num_workers": 1}
    return "fit", *tiny_qa.write_config(folder, data=data, trainer=trainer, load_best=True)


def interrupt_once(arguments, folder, ranks, rng):
    """The signal that ended this start, or None if the run finished."""
    heartbeat = folder / "heartbeat"
    heartbeat.write_text("")
    number, beats, delay = rng.choice(SIGNALS), rng.randint(1, 24), rng.uniform(0, 0.05)
    job = processes.Job(processes._command, arguments, ranks=ranks, cwd=folder)
    # As SLURM does, to every rank and worker; or as a user might, to one rank.
    everyone = number == signal.SIGKILL or rng.random() < 0.5
    targets = job.processes if everyone else [rng.choice(job.processes)]
    while heartbeat.stat().st_size < beats and job.processes[0].is_alive():
        time.sleep(0.005)
    time.sleep(delay)
    for process in targets:
        if process.is_alive():
            with suppress(ProcessLookupError):
                (os.killpg if everyone else os.kill)(process.pid, number)
    outcomes = job.wait()
    expected = -signal.SIGKILL if number == signal.SIGKILL else 75
    assert outcomes[0].code in (0, expected), "\n".join(one.output for one in outcomes)
    return number if outcomes[0].code else None


def test_a_start_clears_what_a_kill_left_half_written_but_not_another_runs(tmp_path):
    for folder in (".", "checkpoints", "epochs", "images", "eval", "test/midi", "other-run"):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / ".file.0123abcd.partial").touch()
    with RunDirectory(tmp_path).owned():
        assert [path.parent.name for path in tmp_path.rglob("*.partial")] == ["other-run"]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_random_interruptions_change_nothing(ranks, tmp_path):
    wanted = int(os.environ.get("RELIT_TEST_INTERRUPTIONS", 10)) // 2
    unbroken = tmp_path / "unbroken"
    processes.run(processes._command, write_config(unbroken, ranks), ranks=ranks, cwd=unbroken)
    rng, survived, runs = random.Random(ranks), Counter(), 0
    while survived.total() < wanted:
        runs += 1
        folder = tmp_path / str(runs)
        arguments = write_config(folder, ranks)
        while number := interrupt_once(arguments, folder, ranks, rng):
            survived[number.name] += 1
        assert run_state(folder / "run") == run_state(unbroken / "run")
        assert not list(folder.glob("run/**/.*.partial"))
    print(f"{ranks} rank(s): {runs} runs survived {dict(survived)}")
