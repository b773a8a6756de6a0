"""Steps that wait for a test's signal, or hang, so that no test on a cluster is a race."""

import os
import time
from pathlib import Path

from lightning import Callback

from relit.runtime import progress, signals


class SlowSteps(Callback):
    """Acts on rank zero, at the end of the first step after each start of a SLURM job.

    Args:
        plan: For each start, "wait" until 3 seconds after a signal, or "hang". Later ones run on.
        tasks: The only tasks of a job array to act in.
    """

    def __init__(self, plan: list[str], tasks: list[int] | None = None):
        self.start = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        self.action = plan[self.start] if self.start < len(plan) else None
        if tasks is not None and int(os.environ["SLURM_ARRAY_TASK_ID"]) not in tasks:
            self.action = None

    def on_train_batch_end(self, trainer, *arguments):
        action, self.action = self.action, None
        if action is None or not trainer.is_global_zero:
            return
        Path(f"{trainer.default_root_dir}-start-{self.start}").touch()
        if action == "hang":
            self.hang()
        while not signals.received:
            progress.advanced()
            time.sleep(0.1)
        time.sleep(3)

    def hang(self):
        time.sleep(3600)
