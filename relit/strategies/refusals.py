"""What cannot be sharded, found before training and by `relit check`."""

from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelPruning, StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import (
    DeepSpeedStrategy,
    FSDPStrategy,
    ModelParallelStrategy,
    StrategyRegistry,
)
from torch.optim import LBFGS, Muon

from relit.runtime.errors import RelitError

OTHER_SHARDING = (DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy)
_REMEDY = "use relit.strategies.ShardedStrategy, as configs/overlays/sharded.yaml does"
_NEED_WHOLE_WEIGHTS = (ModelPruning, StochasticWeightAveraging, WeightAveraging, LBFGS, Muon)


def refuse_unexportable(strategy: Any, ranks: int | None) -> None:
    """Such a run would fail only when it had trained. `strategy` may be a registered name."""
    kind = type(strategy)
    if isinstance(strategy, str) and strategy in StrategyRegistry:
        kind = StrategyRegistry[strategy]["strategy"]
    # FSDP splits nothing on one rank, or when it is told not to.
    mode = getattr(getattr(strategy, "sharding_strategy", None), "name", None)
    keeps_whole = issubclass(kind, FSDPStrategy) and (ranks == 1 or mode == "NO_SHARD")
    if issubclass(kind, OTHER_SHARDING) and not keeps_whole:
        raise RelitError(f"a run under {kind.__name__} cannot be exported; {_REMEDY}")


def refuse_unresumable(strategy: Any) -> None:
    """`Requeue` could save such a run, but would fail when it came to resume it."""
    if isinstance(strategy, OTHER_SHARDING):
        writes_one_file = getattr(strategy, "_state_dict_type", None) == "full"
        if not (writes_one_file or getattr(strategy, "_save_distributed_checkpoint", 1) is False):
            raise RelitError(
                f"{type(strategy).__name__} writes each checkpoint as a folder, which Requeue "
                f"cannot resume; {_REMEDY}"
            )


def refuse_unshardable(trainer: Trainer, module: LightningModule, precision: Any) -> None:
    if str(precision) in ("16", "16-mixed", "16-true"):
        raise RelitError(
            f"ShardedStrategy does not run in precision {precision}; use bf16-mixed or 32-true"
        )
    if trainer.state.fn not in ("fit", None):
        return
    plugin = type(trainer.strategy.checkpoint_io)
    if plugin is not TorchCheckpointIO and not plugin.__module__.startswith("relit."):
        raise RelitError(
            f"ShardedStrategy writes its checkpoints itself, and would never call "
            f"{plugin.__name__}; do without that plugin, or use DDP"
        )
    for saver in trainer.checkpoint_callbacks:
        if "://" in str(folder := getattr(saver, "dirpath", "")):
            raise RelitError(f"a sharded checkpoint needs a local or mounted folder, not {folder}")
    if not module.automatic_optimization:
        raise RelitError("ShardedStrategy needs automatic optimisation; use DDP for this module")
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    for user in (*callbacks, *trainer.optimizers):
        # torch and transformers each have an Adafactor, whose statistics span rows and columns.
        if isinstance(user, _NEED_WHOLE_WEIGHTS) or type(user).__name__ == "Adafactor":
            raise RelitError(
                f"{type(user).__name__} needs whole weights, which under ShardedStrategy no rank "
                "has; do without it, or use DDP"
            )
