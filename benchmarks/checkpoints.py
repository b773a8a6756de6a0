"""How long training stands still for a periodic save.

python benchmarks/checkpoints.py [--baseline CHECKOUT] [--ranks 2] [--folder DIR]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer
from torch import nn

from relit.callbacks import Requeue
from relit.datamodules import ResumableLoader

WIDTH = 1024
# A weight and AdamW's two moments, in float32.
BYTES_PER_WEIGHT = 12
STEPS_PER_SAVE = 2


class Layers(LightningModule):
    _no_split_modules = ("Linear",)

    def __init__(self, gib: float) -> None:
        super().__init__()
        count = round(gib * 2**30 / BYTES_PER_WEIGHT / WIDTH**2)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(count))

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return torch.stack([layer(torch.ones(1, WIDTH)) for layer in self.layers]).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), fused=True)


class TimedRequeue(Requeue):
    """Times the hook in which a save starts, and in which a later step commits it and prunes."""

    def __init__(self, **options: Any) -> None:
        super().__init__(every_n_steps=STEPS_PER_SAVE, **options)
        self.times: dict[str, list[float]] = {"wall": [], "cpu": []}

    def on_train_batch_start(self, trainer: Trainer, *arguments: Any) -> None:
        # This stands for the minutes of training between two saves.
        for thread in threading.enumerate():
            if thread.name == "checkpoint":
                thread.join()
        trainer.strategy.barrier()
        wall, cpu = time.perf_counter(), time.thread_time()
        super().on_train_batch_start(trainer, *arguments)
        self.times["wall"].append(time.perf_counter() - wall)
        self.times["cpu"].append(time.thread_time() - cpu)

    def by_save(self, clock: str) -> list[float]:
        times = self.times[clock]
        starts = range(STEPS_PER_SAVE, len(times), STEPS_PER_SAVE)
        return [sum(times[start : start + STEPS_PER_SAVE]) for start in starts]


def measure(options: argparse.Namespace) -> None:
    requeue = TimedRequeue(**{"asynchronous": False} if options.side == "blocking" else {})
    layout: dict[str, Any] = {"devices": 1}
    if options.side == "sharded":
        from relit.strategies import ShardedStrategy  # A baseline may not have it.

        layout = {"devices": options.ranks, "strategy": ShardedStrategy()}
    steps = STEPS_PER_SAVE * (options.saves + 1)
    trainer = Trainer(
        default_root_dir=options.folder,
        max_steps=steps,
        callbacks=[requeue],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **layout,
    )
    trainer.fit(Layers(options.gib), ResumableLoader(range(steps * options.ranks), 1))
    trainer.print(json.dumps({clock: requeue.by_save(clock) for clock in requeue.times}))


def in_new_process(side: str, tree: Path, options: argparse.Namespace) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        command = [sys.executable, __file__, *sys.argv[1:], "--side", side, "--folder", folder]
        environment = os.environ | {"PYTHONPATH": str(tree.resolve())}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def compare(options: argparse.Namespace) -> None:
    here = Path(__file__).parents[1]
    sides = {"baseline": options.baseline, "blocking": here, "asynchronous": here}
    sides["sharded"] = here if options.ranks > 1 else None
    print(f"Seconds for each save of {options.gib:g} GiB, and their share of the first row's.")
    print(f"{'':14}{'first':>8}{'median':>8}{'mean':>8}{'share':>8}{'CPU mean':>10}{'share':>8}")
    reference = None
    for side, tree in sides.items():
        if tree is not None:
            times = in_new_process(side, tree, options)
            wall, cpu = (statistics.mean(times[clock]) for clock in ("wall", "cpu"))
            reference = reference or (wall, cpu)
            print(
                f"{side:14}{times['wall'][0]:8.2f}{statistics.median(times['wall']):8.2f}"
                f"{wall:8.2f}{wall / reference[0]:8.0%}{cpu:10.2f}{cpu / reference[1]:8.0%}",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, help="a checkout of an earlier relit")
    parser.add_argument("--ranks", type=int, default=1, help="also shard over this many")
    parser.add_argument("--folder", help="on the file system to be measured")
    parser.add_argument("--gib", type=float, default=1.0, help="of weights and optimiser state")
    parser.add_argument("--saves", type=int, default=8)
    parser.add_argument("--side", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    (measure if arguments.side else compare)(arguments)
