"""The strategy that splits weights, gradients and optimiser state between the ranks."""

import pkgutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.distributed as dist
from lightning import LightningModule, Trainer
from lightning.fabric.plugins.collectives.torch_collective import default_pg_timeout
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from relit.models.sharding.deferred import Deferred, deferring
from relit.run import checkpoints, weights
from relit.run.store.tensors import is_sharded
from relit.runtime import ranks
from relit.runtime.errors import RelitError
from relit.runtime.log import log
from relit.strategies.refusals import refuse_unshardable

if TYPE_CHECKING:
    from relit.models.sharding.shards import Shards

# The module keeps its `Shards`, as it stays sharded for any trainer that comes after.
_STATE = "_relit_shards"
_SPLITS = {"eval": "validation", "test": "test", "predict": "predict"}


class ShardedStrategy(DDPStrategy):
    """Gives each rank a share of the weights, gradients and optimiser state, with torch's FSDP2.

    A layer is gathered only while it runs, and the weights outside the layers for a whole step.
    In Python, make the module within `trainer.init_module()`, so that no rank holds all of it to
    start. The module stays sharded afterwards: to use it directly, load the run's export.

    It raises a `RelitError` before training for float16, manual optimisation, an optimiser or a
    callback that needs whole weights, and a module in which it finds no layers. Each rank writes
    its own part of a checkpoint, in a `.parts` folder beside the `.ckpt` file.

    Args:
        layers: The class names of the repeated blocks. By default they are those that the networks
            name in `_no_split_modules`, as transformers' do.
        within_nodes: Shard within each node, and repeat the shards on every node. Only gradients
            then cross the network, but the model has to fit on one node.
        process_group_backend: NCCL on NVIDIA cards and gloo on CPUs, by default.
        timeout: How long a rank waits for the others.
    """

    strategy_name = "relit_sharded"

    def __init__(
        self,
        layers: list[str] | None = None,
        within_nodes: bool = False,
        process_group_backend: str | None = None,
        timeout: timedelta | None = None,
    ) -> None:
        timeout = timeout or default_pg_timeout
        super().__init__(process_group_backend=process_group_backend, timeout=timeout)
        self.layers = [layers] if isinstance(layers, str) else layers
        self.within_nodes = within_nodes
        self._has_told_of_generation = False

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        """DDP's names are not this strategy's."""

    def whole_model(self) -> AbstractContextManager[None]:
        """A block in which each rank has all weights, without gradients. All ranks enter it."""
        return self._shards.whole()

    # Starting and ending.

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        with deferring(), self.precision_plugin.tensor_init_context():
            yield

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        self._shard_once()
        # FSDP2 reuses its buffers, which inference mode would spoil for training.
        for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            loop.inference_mode = False
        if trainer.state.fn == "fit":
            self.setup_optimizers(trainer)
            refuse_unshardable(trainer, self._module, trainer.precision)
        self.setup_precision_plugin()
        self._tell_of_generation(trainer)

    def model_to_device(self) -> None:
        """Each shard is made on its device."""

    def teardown(self) -> None:
        """The shards stay on their devices, since FSDP2 has no way to follow them to the host."""
        for part in (self.precision_plugin, self.accelerator, self.checkpoint_io):
            assert part is not None
            part.teardown()

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _shards(self) -> "Shards":
        if self.lightning_module is None or _STATE not in vars(self._module):
            raise RelitError("the module is not sharded until a call of the trainer has begun")
        return vars(self._module)[_STATE]

    def _shard_once(self) -> None:
        # Only here, as importing FSDP2 would slow every start.
        from relit.models.sharding.shards import Shards

        module, precision = self._module, self.precision_plugin.precision
        autocast = torch.bfloat16 if precision == "bf16-mixed" else None
        if _STATE in vars(module):
            if self._shards.autocast != autocast:
                raise RelitError("the module was sharded in another precision; make a new one")
            if new := [name for name, one in module.named_parameters() if not is_sharded(one)]:
                raise RelitError(f"{new[0]} was added after the module was sharded; make a new one")
            return
        if self._layer_sync is not None:
            self._layer_sync.apply(module)
        self.precision_plugin.convert_module(module)
        _turn_off_layerdrop(module)
        module.example_input_array = None  # The model summary would run it outside any step.
        layers, mesh = self._layers_of(module, module.trainer, precision), self._mesh()
        host_group = dist.new_group(backend="gloo", timeout=self._timeout)
        vars(module)[_STATE] = Shards(module, layers, mesh, self.root_device, autocast, host_group)
        for buffer in module.buffers():
            dist.broadcast(buffer, 0)
        log.info(f"sharded {len(layers):,} layers across {mesh.size(-1):,} ranks")

    def _layers_of(self, module: LightningModule, trainer: Trainer, precision: Any) -> list[Any]:
        """It refuses what cannot be sharded. `relit check` asks too, with a trainer of its own."""
        from relit.models.sharding.layers import find_layers  # It imports transformers.

        refuse_unshardable(trainer, module, precision)
        return find_layers(module, self.layers)

    def _mesh(self) -> DeviceMesh:
        """`init_device_mesh` would give its groups torch's timeout, and not the strategy's."""
        kind, world = self.root_device.type, cast(dist.ProcessGroup, dist.group.WORLD)
        if not (self.within_nodes and self.num_nodes > 1):
            return DeviceMesh.from_group(world, kind, mesh_dim_names=("shards",))
        grid = torch.arange(self.world_size).view(self.num_nodes, -1)
        axes = (grid.T.tolist(), grid.tolist())
        groups = [dist.new_subgroups_by_enumeration(axis, self._timeout)[0] for axis in axes]
        return DeviceMesh.from_group(groups, kind, grid, mesh_dim_names=("nodes", "shards"))

    def _tell_of_generation(self, trainer: Trainer) -> None:
        is_fit = trainer.state.fn == "fit"
        now = {"validate": "eval"}.get(trainer.state.fn or "", trainer.state.fn)
        splits = [s for s in _SPLITS if (s != "predict" if is_fit else s == now)]
        has = getattr(trainer.datamodule, "_has", lambda _: True)  # type: ignore[attr-defined]
        splits = [split for split in splits if has({"eval": "val"}.get(split, split))]
        names = [_SPLITS[split] for split in splits if self._generates(split, None)]
        if names and not self._has_told_of_generation:
            self._has_told_of_generation = True
            size = sum(weight.numel() * weight.itemsize for weight in self._module.parameters())
            can_stop = hasattr(self._module, "prediction_loss_only") and now != "predict"
            log.warning(
                f"to generate in {' and '.join(names)}, each rank gathers the whole model, "
                f"{size / 2**30:,.2f} GiB"
                + "; if that does not fit, set the model's prediction_loss_only: true"
                * can_stop
            )

    def _generates(self, split: str, batch: Any) -> bool:
        ask = getattr(self._module, "_generates", None)
        return ask is not None and ask(split, batch)

    # Steps.

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._shards.run(partial(super().training_step, *args, **kwargs))

    def pre_backward(self, closure_loss: Tensor) -> None:
        self._shards.unused.before_backward()

    def post_backward(self, closure_loss: Tensor) -> None:
        self._shards.unused.after_backward()

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        result = super().optimizer_step(*args, **kwargs)
        self._shards.reshard()  # A batch that gave no loss has had no backward pass to do so.
        return result

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate("eval", super().validation_step, *args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate("test", super().test_step, *args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate("predict", super().predict_step, *args, **kwargs)

    def _evaluate(self, split: str, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # For one batch at a time, so that a signal between two finds the shards in place to save.
        generates = any(ranks.gathered(self._generates(split, args[0])))
        with self.whole_model() if generates else nullcontext():
            return self._shards.run(partial(step, *args, **kwargs))

    def _run_on_first_batch(self, function: Callable[[Any], Any], batch: Any) -> Any:
        """All ranks run rank zero's batch, as it could not run the network by itself."""
        batch = self.broadcast(move_data_to_device(batch, "cpu") if self.is_global_zero else None)
        return self._shards.run(partial(function, move_data_to_device(batch, self.root_device)))

    def on_validation_start(self) -> None:
        self._start_evaluation(self._module.trainer.num_val_batches)

    def on_test_start(self) -> None:
        self._start_evaluation(self._module.trainer.num_test_batches)

    def on_predict_start(self) -> None:
        self._start_evaluation(self._module.trainer.num_predict_batches)

    def _start_evaluation(self, batches: Any) -> None:
        by_rank = ranks.gathered(batches)
        if any(other != batches for other in by_rank):
            raise RelitError(
                f"the ranks have different numbers of batches, {by_rank}, but a sharded network "
                "runs on all of them together; give each rank as many, as DistributedSampler does"
            )
        for part in self._module.modules():
            if getattr(part, "track_running_stats", False):  # As under DDP, rank zero's count.
                for buffer in part.buffers():
                    dist.broadcast(buffer, 0)

    # Checkpoints.

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None
    ) -> None:
        checkpoints.save(checkpoint, filepath, storage_options, sharded=True)

    def remove_checkpoint(self, filepath: str | Path) -> None:
        if self.is_global_zero:
            checkpoints.remove(filepath)

    def load_checkpoint(
        self, checkpoint_path: str | Path, weights_only: bool | None = None
    ) -> dict[str, Any]:
        return checkpoints.read(checkpoint_path)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        # Either way a rank reads only its own rows, and deferred weights are never initialised.
        if not any(isinstance(weight, Deferred) for weight in self._module.parameters()):
            self._shard_once()
        weights.load_state(self._module, checkpoint["state_dict"], strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            weights.load_optimizer(optimizer, state)


def building_for(strategy: Any) -> AbstractContextManager[None]:
    """What `trainer.init_module()` does, for a config's strategy before there is a trainer."""
    path = None if isinstance(strategy, str) else strategy.get("class_path")
    kind = pkgutil.resolve_name(path) if path else None
    is_ours = isinstance(kind, type) and issubclass(kind, ShardedStrategy)
    return deferring() if is_ours else nullcontext()


def _turn_off_layerdrop(module: LightningModule) -> None:
    dropping = [part for part in module.modules() if vars(part).get("layerdrop")]
    for part in dropping:
        vars(part)["layerdrop"] = 0.0
    if dropping:
        log.warning("LayerDrop is turned off, as sharded ranks cannot skip different layers")
