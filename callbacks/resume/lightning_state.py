"""The private state of Lightning's loops, with tests in tests/resume/test_lightning_state.py.

Lightning's own restart logic guesses from its counters where a checkpoint was taken, and replays
hooks to match. Here the checkpoint says where, and the loops are put back exactly there.
"""

import math
import signal
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from lightning import Callback, Trainer
from lightning.fabric.plugins.collectives.torch_collective import default_pg_timeout
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger
from lightning.pytorch.loops.fit_loop import RestartStage
from lightning.pytorch.strategies import DDPStrategy
from torchmetrics import Metric

from relit.runtime import ranks

# What happens next: an optimiser step within an epoch, a validation, or a new epoch.
Phase = Literal["step", "validation", "epoch"]
_LOG_OPTIONS = ("prog_bar", "logger", "on_step", "on_epoch", "metric_attribute")


def _once(owner: Any, method: str, replacement: Callable[..., None]) -> None:
    def replaced(*args: Any, **kwargs: Any) -> None:
        delattr(owner, method)
        replacement(*args, **kwargs)

    setattr(owner, method, replaced)


def choose_checkpoint(trainer: Trainer, choose: Callable[[str | None], Path | None]) -> None:
    """Let `choose`, given the `ckpt_path` argument, decide what this fit loads."""
    connector = trainer._checkpoint_connector

    def start(path: str | None = None, weights_only: bool | None = None) -> None:
        # Under SLURM, Lightning offers any hpc_ckpt_* it finds, even another job's.
        given = None if path is None or Path(path).name.startswith("hpc_ckpt_") else str(path)
        connector.resume_start(choose(given), weights_only=weights_only is not False)

    _once(connector, "resume_start", start)


def skip_lightning_signal_handlers(trainer: Trainer) -> None:
    """They save inside the handler, run a collective there, and are inherited by workers."""
    _once(trainer._signal_connector, "register_signal_handlers", lambda: None)


def raise_after_teardown(trainer: Trainer, interrupt: KeyboardInterrupt) -> None:
    """Call in `on_exception`. Lightning would go on to `sys.exit`, even in a notebook."""

    def teardown() -> None:
        trainer._teardown()
        trainer.state.stage = None
        if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:  # Lightning's doing.
            signal.signal(signal.SIGINT, signal.default_int_handler)
        raise interrupt

    _once(trainer, "_teardown", teardown)


def drop_abandoned_sums(trainer: Trainer) -> None:
    """After an interrupt, a trainer still holds what was logged in the unfinished pass."""
    training = trainer.fit_loop.epoch_loop
    for loop in (training, training.val_loop, trainer.validate_loop, trainer.test_loop):
        loop._results.reset()


def drop_replacements(trainer: Trainer) -> None:
    """Undo those that an early exit left unused."""
    vars(trainer._checkpoint_connector).pop("resume_start", None)
    vars(trainer._signal_connector).pop("register_signal_handlers", None)
    for method in ("reset", "advance"):
        vars(trainer.fit_loop.epoch_loop).pop(method, None)


def keep_ddp_buckets(trainer: Trainer) -> bool:
    """Stop DDP regrouping gradients after its first step, which changes the order of summing."""
    strategy = trainer.strategy
    if not isinstance(strategy, DDPStrategy):
        return True
    options = strategy._ddp_kwargs
    return options.setdefault("find_unused_parameters", not options.get("static_graph"))


def extend_collective_timeout(trainer: Trainer, timeout: timedelta) -> timedelta | None:
    """Let collectives wait this long, unless the user chose a timeout. Give the one in force."""
    strategy = trainer.strategy
    if not isinstance(strategy, DDPStrategy):
        return None
    if strategy._timeout == default_pg_timeout < timeout:
        strategy._timeout = timeout
        if dist.is_initialized() and dist.group.WORLD is not None:
            dist.group.WORLD.set_timeout(timeout)
    return strategy._timeout


def move_tensorboard(logger: TensorBoardLogger, folder: Path) -> None:
    if logger._experiment is None:
        logger._root_dir = str(folder)


def move_wandb(logger: WandbLogger, folder: Path) -> None:
    logger._save_dir = logger._wandb_init["dir"] = str(folder)


def wandb_options(logger: WandbLogger) -> dict[str, Any]:
    """The arguments that the logger will give, or gave, to `wandb.init`."""
    return logger._wandb_init


def started_wandb_run(logger: WandbLogger) -> Any:
    return logger._experiment


def close_wandb_run(logger: WandbLogger, exit_code: int = 0) -> None:
    """The logger opens its run again if it is used later."""
    if logger._experiment is not None:
        if exit_code:
            logger._experiment.mark_preempting()
        logger._experiment.finish(exit_code)
        logger._experiment = None


def callbacks(trainer: Trainer) -> list[Callback]:
    """The live list. Lightning sets the attribute from outside, so type checkers miss it."""
    return trainer.callbacks  # type: ignore[attr-defined]


def schedules_accumulation(trainer: Trainer) -> bool:
    return any(isinstance(one, GradientAccumulationScheduler) for one in callbacks(trainer))


def capture(trainer: Trainer, phase: Phase) -> dict[str, Any]:
    """What a checkpoint lacks for an exact return to this point. Runs on all ranks."""
    loop = trainer.fit_loop.epoch_loop
    done, accumulate = loop.batch_progress.current.completed, trainer.accumulate_grad_batches
    # A stop inside an accumulation window loses its gradients, so the window runs again.
    lost = done % accumulate if phase == "step" else 0
    return {
        "phase": phase,
        "batches": done - lost,
        "total_batches": loop.batch_progress.total.completed - lost,
        "accumulate": accumulate,
        "is_last_batch": phase != "step" and loop.batch_progress.is_last_batch,
        "should_stop": trainer.should_stop,
        "validation_batches": dict(loop.val_loop._seen_batches_per_dataloader),
        "callback_metrics": _on_host(trainer._logger_connector._callback_metrics),
        "saved_steps": {one.state_key: one._last_global_step_saved for one in savers(trainer)},
        "validation_total": loop.val_loop.batch_progress.total.completed,
        "epoch_sums": ranks.gathered(_epoch_sums(trainer)),
    }


def reopen_epoch(checkpoint: dict[str, Any]) -> None:
    """Lightning closes an epoch that `max_steps` cut short; a longer run has to finish it."""
    checkpoint["epoch"] -= 1
    for tracker in checkpoint["loops"]["fit_loop"]["epoch_progress"].values():
        tracker["processed"] -= 1
        tracker["completed"] -= 1


def before_fit(trainer: Trainer, state: dict[str, Any]) -> None:
    """Call in `on_fit_start`, as Lightning decides after it whether anything is left to do."""
    trainer._logger_connector._callback_metrics.update(state["callback_metrics"])
    if state["phase"] != "validation":
        trainer.should_stop = state["should_stop"]
    elif trainer.max_steps == state["step"]:
        trainer.fit_loop.epoch_loop.max_steps += 1  # Until the last step's validation begins.
        state["at_max_steps"] = True


def restore(trainer: Trainer, state: dict[str, Any]) -> None:
    """Call in `on_train_start`: after Lightning's own repairs, before the epoch loop's."""
    fit_loop, loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    fit_loop._restarting = loop._restarting = loop.val_loop._restarting = False
    loop._restart_stage = loop.val_loop._restart_stage = RestartStage.NONE
    trainer._logger_connector._callback_metrics.update(state["callback_metrics"])
    for saver in savers(trainer):
        saver._last_global_step_saved = state["saved_steps"].get(saver.state_key, 0)
    if trainer.enable_validation and trainer.val_dataloaders is None:
        trainer.validating = True
        loop.val_loop.setup_data()  # Later it would clear the counts below.
        trainer.training = True
    loop.val_loop._seen_batches_per_dataloader.update(state["validation_batches"])
    if state["phase"] == "epoch":
        fit_loop._restart_stage = RestartStage.NONE
        return

    fit_loop._restart_stage = RestartStage.RESTARTED_MID_EPOCH  # Its start hooks have run.
    # On other ranks or accumulation, the same steps are a different number of micro-batches.
    before = state["accumulate"]
    accumulate = before if schedules_accumulation(trainer) else trainer.accumulate_grad_batches
    steps = math.ceil(state["batches"] / before)
    batches = int(min(steps * accumulate, trainer.num_training_batches))
    total = state["total_batches"] * accumulate // before
    for tracker, count in (
        (loop.batch_progress.current, batches),
        (loop.batch_progress.total, total),
        (loop.val_loop.batch_progress.total, state["validation_total"]),
    ):
        tracker.reset()
        tracker.increment_by(count)
    loop.batch_progress.is_last_batch = state["is_last_batch"]
    if len(state["epoch_sums"]) == ranks.world_size():
        _restore_epoch_sums(trainer, state["epoch_sums"][ranks.rank()])

    def redo_epoch_start() -> None:
        trainer.accumulate_grad_batches = accumulate
        if trainer.progress_bar_callback is not None:
            trainer.progress_bar_callback.on_train_epoch_start(trainer, trainer.lightning_module)

    def go_to_validation(data_fetcher: object) -> None:
        loop.max_steps -= state.get("at_max_steps", False)
        trainer.should_stop = state["should_stop"]
        # A validation that goes by the clock is due.
        trainer._last_val_time = -math.inf  # type: ignore[attr-defined]

    _once(loop, "reset", redo_epoch_start)  # It would set the counters to zero.
    if state["phase"] == "validation":
        loop._restarting = True  # Keeps the loop open after an epoch's last batch.
        loop.val_loop._has_run = False
        _once(loop, "advance", go_to_validation)


def savers(trainer: Trainer) -> list[ModelCheckpoint]:
    return [one for one in callbacks(trainer) if isinstance(one, ModelCheckpoint)]


def _on_host(values: dict[str, Any]) -> dict[str, Any]:
    def copy(value: Any) -> Any:
        if isinstance(value, list):
            return [copy(item) for item in value]
        return value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else value

    return {name: copy(value) for name, value in values.items()}


def _epoch_sums(trainer: Trainer) -> dict[str, Any]:
    """This rank's running sums behind `self.log(on_epoch=True)` and the module's torchmetrics."""
    logged = [
        {
            "arguments": {name: getattr(result.meta, name) for name in ("fx", "name")}
            | {name: getattr(result.meta, name) for name in _LOG_OPTIONS}
            | {
                "add_dataloader_idx": result.meta.add_dataloader_idx,
                "reduce_fx": result.meta.reduce_fx.__name__,
                "sync_dist": result.meta.sync.should,
                "rank_zero_only": result.meta.sync.rank_zero_only,
            },
            "sums": _on_host(result.metric_state),
        }
        for result in trainer.fit_loop.epoch_loop._results.values()
        if result.meta.on_epoch and not result.has_reset
    ]
    metrics = {
        name: _on_host(metric.metric_state)
        for name, metric in trainer.lightning_module.named_modules()
        if isinstance(metric, Metric) and metric.update_called
    }
    return {"logged": logged, "metrics": metrics}


def _restore_epoch_sums(trainer: Trainer, sums: dict[str, Any]) -> None:
    module, results = trainer.lightning_module, trainer.fit_loop.epoch_loop._results

    def fill(metric: Any, states: dict[str, Any]) -> None:
        for name, state in states.items():
            setattr(metric, name, trainer.strategy.batch_to_device(state))
        metric._update_count = 1

    for name, states in sums["metrics"].items():
        fill(module.get_submodule(name), states)
    for entry in sums["logged"]:
        arguments = entry["arguments"]
        attribute = arguments["metric_attribute"]
        value: Any = torch.zeros((), device=module.device)
        value = module.get_submodule(attribute) if attribute else value
        results.log(value=value, batch_size=1, sync_dist_fn=trainer.strategy.reduce, **arguments)
        result = results[f"{arguments['fx']}.{arguments['name']}"]
        fill(result, entry["sums"])
        result._forward_cache = None
    # Otherwise the next batch counts as the epoch's first, which clears the sums.
    trainer._logger_connector._first_loop_iter = False
