"""A module whose weights torch's FSDP2 has split between the ranks, and the ways to run it."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from relit.models.sharding import lockstep
from relit.models.sharding.deferred import Deferred, values_of
from relit.models.sharding.layers import own_weights
from relit.models.sharding.stand_in import gathered
from relit.models.sharding.unused import UnusedWeights
from relit.runtime import progress
from relit.runtime.errors import RelitError

T = TypeVar("T")
# A part of a module, and its name for a weight.
_Place = tuple[Any, str]


class _Root(nn.Module):
    """Its forward is a whole step, so a task may read its embeddings and head anywhere in one.

    As units of their own they would be gathered for each chunk of a loss, in which ranks differ.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, step: Callable[[], T]) -> T:
        return step()


class Shards:
    """Shards a module in place, for good. All ranks have to make every call.

    Args:
        module: On the host. Its deferred weights are made now, a layer at a time.
        layers: The parts that are gathered only while they run.
        mesh: The ranks that share the weights, after those that repeat them if it has two axes.
        device: This rank's.
        autocast: The type of mixed precision, if any.
        host_group: A gloo group of all ranks.
    """

    def __init__(
        self,
        module: nn.Module,
        layers: list[nn.Module],
        mesh: DeviceMesh,
        device: torch.device,
        autocast: torch.dtype | None,
        host_group: Any,
    ) -> None:
        self.autocast = autocast
        self._module, self._mesh, self._device = module, mesh, device
        self._root: Any = _Root(module)
        # Each is a dict of hooks, and the key in it of one that gathers or frees weights.
        self._hooks: list[tuple[dict[int, Any], int]] = []
        self._is_whole = False
        places = _places(module)
        # Autocast would keep its rounded copy of every layer until backward, so they are gathered
        # in that type instead, which halves the traffic too. Gradients are summed in float32.
        policy = MixedPrecisionPolicy(autocast, torch.float32, cast_forward_inputs=False)
        units = {
            layer: [places.pop(weight) for weight in layer.parameters() if weight in weights]
            for layer, weights in own_weights(module, layers, autocast is not None).items()
        }
        outer = list(places.values())
        del places  # It would keep the whole weights alive.
        self._move_buffers()
        # First, as FSDP2 does not look for a root's weights within layers that are sharded already.
        self._shard(self._root, outer, reshard_after_forward=False)
        for layer, weights in units.items():
            self._shard(layer, weights, **({"mp_policy": policy} if autocast else {}))
            if autocast is not None:
                self._widen_without_autocast(layer, weights)
        module.to(device)
        self._guard({part for weight in outer for part, _ in weight}, layers)
        # FSDP2 takes the gradients' types from what is trainable now, but a layer may thaw later.
        with _none_wholly_frozen(units.values()), torch.no_grad():
            self.run(lambda: None)
            self.unused = UnusedWeights([self._root, *layers], host_group)

    def run(self, step: Callable[[], T]) -> T:
        """Call `step`, in which every rank has to run the same layers in the same order."""
        if self._is_whole:
            return step()
        try:
            with lockstep.required(True):
                return self._root(step)
        finally:
            if not torch.is_grad_enabled():
                self.reshard()

    def reshard(self) -> None:
        """Free what was left gathered for a backward pass."""
        self._root.reshard()

    @contextmanager
    def whole(self) -> Iterator[None]:
        """Within this block each rank has all weights, and may run them as it likes."""
        with ExitStack() as undo, torch.no_grad(), lockstep.required(False):
            undo.callback(setattr, self, "_is_whole", self._is_whole)
            self._is_whole = True
            for weight, places in _places(self._module).items():
                if isinstance(weight, DTensor):
                    undo.callback(_put, places, weight)
                    _put(places, nn.Parameter(gathered(weight), weight.requires_grad))
            for hooks, key in self._hooks:
                undo.callback(hooks.__setitem__, key, hooks[key])
                hooks[key] = lambda *_: None
            yield

    def _shard(self, unit: nn.Module, weights: list[list[_Place]], **options: Any) -> None:
        for places in weights:
            _put(places, self._own_rows(_at(places)))
        others = set(unit.parameters()) - {_at(places) for places in weights}
        with self._noting_hooks(unit):
            fully_shard(unit, mesh=self._mesh, ignored_params=others, **options)
        # An error may be caught, as a picture's is, and must not leave the unit in mid-forward.
        unit._forward_hooks_always_called[next(reversed(unit._forward_hooks))] = True
        if self._mesh.ndim == 2:  # The nodes may have drawn different weights.
            for places in weights:
                rows = _at(places).detach().to_local()
                dist.broadcast(rows, group=self._mesh.get_group(0), group_src=0)
        progress.advanced()

    def _own_rows(self, weight: nn.Parameter) -> nn.Parameter:
        """A weight on the device, of which only the rows that FSDP2 will keep are filled in."""
        size = -(-len(weight) // self._mesh.size(-1))
        start = size * self._mesh.get_local_rank(self._mesh.ndim - 1)
        rows = slice(min(start, len(weight)), start + size)
        values = torch.empty(weight.shape, dtype=weight.dtype, device=self._device)
        values[rows] = values_of(weight, rows)
        return nn.Parameter(values, weight.requires_grad)

    def _move_buffers(self) -> None:
        for part in self._module.modules():
            for name, buffer in part.named_buffers(recurse=False):
                if isinstance(buffer, Deferred):
                    buffer = values_of(buffer).clone()
                part._buffers[name] = buffer.to(self._device)

    @contextmanager
    def _noting_hooks(self, unit: nn.Module) -> Iterator[None]:
        kinds: list[Any] = [unit._forward_pre_hooks, unit._forward_hooks]
        before = {key for hooks in kinds for key in hooks}
        yield
        self._hooks += [(hooks, key) for hooks in kinds for key in hooks if key not in before]

    def _widen_without_autocast(self, layer: nn.Module, weights: list[list[_Place]]) -> None:
        """The start-up probes run in float32. FSDP2 puts the shards back after the call."""
        rounded = [places for places in weights if _at(places).dtype == torch.float32]
        device = self._device.type

        def widen(*_: Any) -> None:
            if not torch.is_autocast_enabled(device):
                for places in rounded:
                    _put(places, _at(places).float())

        with self._noting_hooks(layer):
            layer.register_forward_pre_hook(widen)

    def _guard(self, owners: set[nn.Module], layers: Collection[nn.Module]) -> None:
        """Outside a step, torch would fail obscurely, and `generate` would hang the ranks."""
        for part in self._module.children():
            owner = next((one for one in part.modules() if one in owners), None)
            if owner is not None and part not in layers:
                part.register_forward_pre_hook(partial(_refuse_if_sharded, owner))
        for part in self._module.modules():
            if hasattr(part, "generate"):
                # By this mark transformers would keep the ranks in step while they generate.
                vars(part).pop("_is_fsdp_managed_module", None)
                if part is not self._module:
                    vars(part)["generate"] = partial(_generate_if_whole, part)


def _places(module: nn.Module) -> dict[nn.Parameter, list[_Place]]:
    """A tied weight has several."""
    places: dict[nn.Parameter, list[_Place]] = {}
    for part in module.modules():
        for name, weight in part.named_parameters(recurse=False, remove_duplicate=False):
            places.setdefault(weight, []).append((part, name))
    return places


def _at(places: list[_Place]) -> Any:
    part, name = places[0]
    return part._parameters[name]


def _put(places: list[_Place], weight: Tensor) -> None:
    for part, name in places:
        part._parameters[name] = weight


@contextmanager
def _none_wholly_frozen(layers: Iterable[list[list[_Place]]]) -> Iterator[None]:
    with ExitStack() as undo:
        for layer in layers:
            weights = [one for one in map(_at, layer) if one.is_floating_point()]
            if weights and not any(weight.requires_grad for weight in weights):
                weights[0].requires_grad_(True)
                undo.callback(weights[0].requires_grad_, False)
        yield


_REMEDY = "have every rank enter `with trainer.strategy.whole_model():`, or load the run's export"


def _refuse_if_sharded(owner: nn.Module, *_: Any) -> None:
    if all(isinstance(weight, DTensor) for weight in owner.parameters(recurse=False)):
        raise RelitError(f"a sharded network runs only within the trainer's steps; {_REMEDY}")


def _generate_if_whole(network: Any, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(weight, DTensor) for weight in network.parameters()):
        raise RelitError(f"a sharded network cannot generate; {_REMEDY}")
    return type(network).generate(network, *args, **kwargs)
