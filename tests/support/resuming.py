"""Interrupting a run with a real signal, and comparing what runs leave behind."""

import csv
import hashlib
import json
import os
import signal as signals
import subprocess
import threading
from pathlib import Path

import torch
from lightning import Callback

from relit.run import checkpoints

TIMINGS = ("runtime", "per_second", "peak_memory_gib", "peak_flops_percent")


def wait_for_writing():
    for thread in threading.enumerate():
        if thread.name == "checkpoint":
            thread.join()


class SignalAt(Callback):
    """Signals its own process, once. In a config it is `tests.support.resuming.SignalAt`.

    Args:
        step: Signal when this optimiser step has been taken; a resumed run is past it.
        tick: Or signal at this moment, counting from 0 the hooks below.
        signal: Its name.
        rank: The only rank that gets it.
        with_workers: Signal the whole process group, as SLURM does.
    """

    def __init__(
        self,
        step: int | None = None,
        tick: int | None = None,
        signal: str = "SIGUSR1",
        rank: int = 0,
        with_workers: bool = False,
    ):
        self.step, self.tick, self.rank = step, tick, rank
        self.signal, self.with_workers = signals.Signals[signal], with_workers
        self.moments = []
        self.batches = []

    def _send(self, trainer):
        if trainer.global_rank != self.rank:
            return
        if self.signal is signals.SIGKILL:  # So that a test knows which checkpoints there are.
            wait_for_writing()
        if self.with_workers:  # From another process: workers rightly obey their own parent.
            command = f"kill -{int(self.signal)} -{os.getpid()}"
            subprocess.run(["sh", "-c", command], process_group=0, check=True)
        else:
            os.kill(os.getpid(), self.signal)

    def _moment(self, trainer, name):
        if len(self.moments) == self.tick:
            self._send(trainer)
        self.moments.append(name)

    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        if trainer.global_step + 1 == self.step:
            self._send(trainer)

    def on_fit_start(self, trainer, pl_module):
        self._moment(trainer, "start")

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self.batches.append((trainer.current_epoch, batch_idx))
        self._moment(trainer, "train")

    def on_validation_batch_end(self, trainer, pl_module, *arguments):
        self._moment(trainer, "validation")

    def on_train_epoch_end(self, trainer, pl_module):
        self._moment(trainer, "epoch end")

    def on_save_checkpoint(self, trainer, pl_module, checkpoint):
        self._moment(trainer, "save")

    def on_test_batch_end(self, trainer, pl_module, *arguments):
        self._moment(trainer, "test")


def _hashed(weights):
    raw = (tensor.flatten().view(torch.uint8).numpy().tobytes() for tensor in weights.values())
    return hashlib.sha256(b"".join(raw)).hexdigest()


def _untimed(values):
    return {name: value for name, value in values.items() if not name.endswith(TIMINGS)}


def metric_rows(folder):
    with Path(folder, "metrics.csv").open(newline="") as file:
        return [_untimed(row) for row in csv.DictReader(file)]


def run_state(folder):
    """Everything in a finished run that must not show whether it was interrupted."""
    folder = Path(folder)
    state = {"metrics.csv": metric_rows(folder)}
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        if name.endswith("_results.json"):
            state[name] = _untimed(json.loads(path.read_text()))
        elif (
            name.split("/")[0] in ("model", "adapter", "epochs", "eval", "test", "images")
            and path.is_file()
        ):
            state[name] = hashlib.sha256(path.read_bytes()).hexdigest()
        elif path.suffix == ".ckpt" and not path.name.startswith("resume-"):
            checkpoint = checkpoints.read(path, lazy=False)
            state[name] = checkpoint["global_step"], _hashed(checkpoint["state_dict"])
    assert "model/model.safetensors" in state and state["metrics.csv"]
    return state
