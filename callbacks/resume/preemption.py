"""How the ranks agree that a signal has come, and leave together."""

import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from enum import IntEnum
from pathlib import Path
from threading import Thread
from typing import NoReturn

import torch
import torch.distributed as dist
from lightning import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment

from relit.cluster import slurm, watchdog
from relit.cluster.attempt import Attempt, Cause
from relit.runtime import progress, ranks, signals
from relit.runtime.errors import RelitError
from relit.runtime.log import log

from . import lightning_state
from .trainer_setup import flush_loggers

_SECONDS_FOR_LOGGERS = 20


class Action(IntEnum):
    """Ordered, so that ranks agree by taking the largest."""

    CONTINUE = 0
    SAVE = 1
    INTERRUPT = 2
    STOP = 3
    REQUEUE = 4


_CAUSES = {Action.STOP: Cause.SIGTERM, Action.REQUEUE: Cause.TIME_LIMIT}


class Preemption:
    def __init__(
        self,
        requeue_signal: int,
        exit_code: int,
        hang_minutes: float | None,
        grace_seconds: float | None,
    ) -> None:
        self._signals = {signal.SIGTERM, requeue_signal}
        self._requeue_signal = requeue_signal
        self._exit_code = exit_code
        self._hang_seconds = hang_minutes and 60 * hang_minutes
        self._grace_seconds = grace_seconds
        self._host_group: dist.ProcessGroup | None = None
        self._collective_timeout: timedelta | None = None
        self._attempt: Attempt | None = None
        self._watched_pid: int | None = None

    @contextmanager
    def watching(self, trainer: Trainer) -> Iterator[None]:
        """Hold the signals and run the watchdog. Calls may nest."""
        self._collective_timeout = lightning_state.extend_collective_timeout(
            trainer, self._longest_wait()
        )
        with self.watching_rank(trainer.default_root_dir, trainer.global_rank, trainer.world_size):
            yield

    @contextmanager
    def watching_rank(self, root: str | Path, rank: int, world_size: int) -> Iterator[None]:
        """The part of `watching` that needs no trainer."""
        settings = watchdog.Settings(
            hang_seconds=self._hang_seconds,
            grace_seconds=self._grace_seconds,
            requeue_signal=self._requeue_signal,
            exit_code=self._exit_code,
            rank=rank,
            world_size=world_size,
        )
        with ExitStack() as stack:
            stack.enter_context(signals.holding(self._signals))
            if self._watched_pid != os.getpid():  # A spawned rank has a copy of this object.
                self._watched_pid = os.getpid()
                stack.callback(setattr, self, "_watched_pid", None)
                self._attempt = Attempt.begin(root)
                if self._hang_seconds or self._grace_seconds:
                    stack.enter_context(watchdog.watching(settings, self._attempt))
            yield

    def _longest_wait(self) -> timedelta:
        """A collective that timed out would end the job before the watchdog could act.

        Under SLURM the watchdog ends every hang, so a rank may wait as long as another one works.
        """
        if self._hang_seconds is None:
            return timedelta(0)
        return timedelta(seconds=2 * self._hang_seconds, days=7 if slurm.job_id() else 0)

    def wanted_here(self) -> Action:
        if self._requeue_signal in signals.received:
            return Action.REQUEUE
        if signal.SIGTERM in signals.received:
            return Action.STOP
        return Action.INTERRUPT if signal.SIGINT in signals.received else Action.CONTINUE

    def agree(self, save_due: bool = False) -> Action:
        return Action(self.largest(max(self.wanted_here(), int(save_due))))

    def largest(self, value: int) -> int:
        return self._reduced(value, dist.ReduceOp.MAX)

    def smallest(self, value: int) -> int:
        return self._reduced(value, dist.ReduceOp.MIN)

    def barrier(self) -> None:
        self._reduced(0, dist.ReduceOp.MAX)

    def _reduced(self, value: int, operation: dist.ReduceOp.RedOpType) -> int:
        if ranks.world_size() == 1:
            return value
        if self._host_group is None and dist.get_backend() != "gloo":
            # Over NCCL, reading the result would wait for all the work queued on the GPU.
            self._host_group = dist.new_group(backend="gloo", timeout=self._collective_timeout)
        agreed = torch.tensor(int(value))
        dist.all_reduce(agreed, operation, self._host_group)
        return int(agreed)

    def leave(self, trainer: Trainer, action: Action) -> NoReturn:
        """Call once everything is saved: SLURM's SIGTERM follows a requeue at once."""
        progress.advanced()
        has_cached = self.largest(progress.counters[progress.CACHE_PARTS]) > 0
        # The flush has a thread, so that a logger with no network cannot use up the grace period.
        flush = Thread(target=flush_loggers, args=(trainer, self._exit_code), daemon=True)
        flush.start()
        flush.join(_SECONDS_FOR_LOGGERS)
        failure = None
        if trainer.is_global_zero:
            try:
                self._requeue_if_due(trainer, action, has_cached)
            except RelitError as error:
                failure = error
        self.barrier()  # A launcher that sees one rank exit ends the others.
        signals.received.clear()
        if failure is not None:
            raise failure
        if action is Action.INTERRUPT and trainer.world_size == 1:
            raise KeyboardInterrupt
        # Lightning's own launcher answers a failing child by killing rank zero, status and all.
        environment = getattr(trainer.strategy, "cluster_environment", None)
        is_child = isinstance(environment, LightningEnvironment) and not trainer.is_global_zero
        raise SystemExit(0 if is_child else self._exit_code)

    def _requeue_if_due(self, trainer: Trainer, action: Action, has_cached: bool) -> None:
        attempt = self._attempt or Attempt.begin(trainer.default_root_dir)
        if action is Action.INTERRUPT:
            log.info("interrupted; run the same command to resume")
        elif not attempt.end(_CAUSES[action], has_cached):
            log.info("stopped by a signal; run the same command to resume")

    def close(self) -> None:
        if self._host_group is not None:
            dist.destroy_process_group(self._host_group)
            self._host_group = None
