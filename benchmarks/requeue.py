"""What Requeue costs per step, and whether resuming takes longer late in an epoch.

python benchmarks/requeue.py train-v1.1.json [--devices 2]
"""

import argparse
import os
import signal
import statistics
import tempfile
import time
from contextlib import suppress
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from relit.callbacks import Requeue
from relit.datamodules import QADataModule, ResumableLoader
from relit.lit_modules import QAModule

QUIET: dict[str, Any] = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class TimedRequeue(Requeue):
    """Times the only hook that runs each step, and the whole step around it."""

    def __init__(self) -> None:
        super().__init__()
        self.starts: list[float] = []
        self.costs: list[float] = []

    def on_train_batch_start(self, trainer: Trainer, *arguments: Any) -> None:
        trainer.strategy.barrier()  # Waiting for a slower rank is no cost of the callback's.
        self.starts.append(time.perf_counter())
        super().on_train_batch_start(trainer, *arguments)
        self.costs.append(time.perf_counter() - self.starts[-1])


def overhead(squad: str, devices: int, steps: int) -> None:
    requeue = TimedRequeue()
    with tempfile.TemporaryDirectory() as root:
        trainer = Trainer(
            default_root_dir=root, max_steps=steps, devices=devices, callbacks=[requeue], **QUIET
        )
        trainer.fit(QAModule("distilbert/distilbert-base-uncased"), QADataModule(squad))
    pairs = zip(requeue.starts, requeue.starts[1:], strict=False)
    step = statistics.median(after - before for before, after in pairs)
    cost = statistics.median(requeue.costs)
    trainer.print(f"step {step:.2f} s, callback {1e3 * cost:.2f} ms: {cost / step:.4%}")


class Linear(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return (self.weight * batch[0]).square()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.0)


class StopAt(Callback):
    def __init__(self, step: int) -> None:
        self.step = step
        self.first_batch = 0.0

    def on_train_batch_end(self, trainer: Trainer, *arguments: Any) -> None:
        self.first_batch = self.first_batch or time.process_time()
        if trainer.global_step >= self.step:
            os.kill(os.getpid(), signal.SIGTERM)


def resume_times(examples: int = 200_000, batch_size: int = 200) -> None:
    def run_until(step: int) -> float:
        stop, start = StopAt(step), time.process_time()
        trainer = Trainer(
            default_root_dir=root, max_epochs=1, devices=1, callbacks=[Requeue(), stop], **QUIET
        )
        with suppress(SystemExit):
            trainer.fit(Linear(), ResumableLoader(range(examples), batch_size))
        return stop.first_batch - start

    with tempfile.TemporaryDirectory() as root:
        for share in (0.01, 0.5, 0.99):
            run_until(int(share * examples / batch_size))
            seconds = statistics.median(run_until(0) for _ in range(5))
            print(f"at {share:.0%} of an epoch: {1e3 * seconds:.0f} ms of CPU to the first batch")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("squad")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--steps", type=int, default=6)
    options = parser.parse_args()
    overhead(options.squad, options.devices, options.steps)
    if options.devices == 1:
        resume_times()
