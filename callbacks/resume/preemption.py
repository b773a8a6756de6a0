"""How the ranks agree that a signal has come, and leave together."""

import signal
from enum import IntEnum
from threading import Thread
from typing import NoReturn

import torch
import torch.distributed as dist
from lightning import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment

from relit.runtime import ranks, signals
from relit.runtime.errors import RelitError
from relit.runtime.log import log

from . import slurm
from .trainer_setup import flush_loggers

_SECONDS_FOR_LOGGERS = 20


class Action(IntEnum):
    """Ordered, so that ranks agree by taking the largest."""

    CONTINUE = 0
    SAVE = 1
    INTERRUPT = 2
    STOP = 3
    REQUEUE = 4


class Preemption:
    def __init__(self, requeue_signal: int, exit_code: int) -> None:
        self.signals = {signal.SIGTERM, requeue_signal}
        self._requeue_signal = requeue_signal
        self._exit_code = exit_code
        self._host_group: dist.ProcessGroup | None = None

    def wanted_here(self) -> Action:
        if self._requeue_signal in signals.received:
            return Action.REQUEUE
        if signal.SIGTERM in signals.received:
            return Action.STOP
        return Action.INTERRUPT if signal.SIGINT in signals.received else Action.CONTINUE

    def agree(self, save_due: bool = False) -> Action:
        return Action(self.largest(max(self.wanted_here(), int(save_due))))

    def largest(self, value: int) -> int:
        if ranks.world_size() == 1:
            return value
        if self._host_group is None and dist.get_backend() != "gloo":
            # Over NCCL, reading the result would wait for all the work queued on the GPU.
            self._host_group = dist.new_group(backend="gloo")
        agreed = torch.tensor(int(value))
        dist.all_reduce(agreed, dist.ReduceOp.MAX, self._host_group)
        return int(agreed)

    def leave(self, trainer: Trainer, action: Action) -> NoReturn:
        """Call once everything is saved: SLURM's SIGTERM follows a requeue at once."""
        job, failure = slurm.job_id(), None
        # In a thread, so that a logger with no network cannot use up the grace period.
        flush = Thread(target=flush_loggers, args=(trainer, self._exit_code), daemon=True)
        flush.start()
        flush.join(_SECONDS_FOR_LOGGERS)
        if trainer.is_global_zero and action is Action.REQUEUE and job is not None:
            try:
                slurm.requeue(job)
            except RelitError as error:
                failure = error
        else:
            cause = "interrupted" if action is Action.INTERRUPT else "stopped by a signal"
            log.info(f"{cause}; run the same command to resume")
        self.largest(0)  # A launcher that sees one rank exit ends the others.
        signals.received.clear()
        if failure is not None:
            raise failure
        if action is Action.INTERRUPT and trainer.world_size == 1:
            raise KeyboardInterrupt
        # Lightning's own launcher answers a failing child by killing rank zero, status and all.
        environment = getattr(trainer.strategy, "cluster_environment", None)
        is_child = isinstance(environment, LightningEnvironment) and not trainer.is_global_zero
        raise SystemExit(0 if is_child else self._exit_code)

    def close(self) -> None:
        if self._host_group is not None:
            dist.destroy_process_group(self._host_group)
            self._host_group = None
