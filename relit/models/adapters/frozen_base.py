"""The weights beneath the adapters, which checkpoints name by fingerprint and do not hold."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from relit.models.adapters.layers import adapter_layers
from relit.models.sharding.deferred import values_of
from relit.runtime import progress
from relit.runtime.errors import RelitError


class FrozenBase:
    """It is given the network at each call, and knows its weights by name.

    Args:
        network: With its adapters added.
        loadable: The weights that can be had again from where the network came from.
    """

    def __init__(self, network: nn.Module, loadable: Collection[nn.Parameter]) -> None:
        hashes = {weight: _hash(weight) for weight in loadable if not weight.requires_grad}
        self._known = {
            name: (weight.shape, hashes[weight])
            for name, weight in _weights(network).items()
            if weight in hashes
        }
        self._trained = {name for name, w in _weights(network).items() if w.requires_grad}
        self.dtype = torch.float32
        # Once it has been held in bf16, the base has lost its last digits for good.
        self._is_rounded = False

    def weights(self, network: nn.Module) -> dict[str, nn.Parameter]:
        """Those that are still as they were loaded. One that has thawed never counts again."""
        present = _weights(network)
        for name, (shape, _) in list(self._known.items()):
            if name in present and present[name].shape != shape:
                present[name].requires_grad_(True)  # A resized vocabulary has rows to learn.
            if name not in present or present[name].requires_grad:
                del self._known[name]
        return {name: present[name] for name in self._known}

    def fingerprint(self, network: nn.Module) -> dict[str, Any]:
        hashes = {name: self._known[name][1] for name in self.weights(network)}
        return {"hashes": hashes, "rounded": self._is_rounded}

    def match(self, network: nn.Module, fingerprint: Mapping[str, Any], source: object) -> None:
        """Become the base that `fingerprint` describes, or refuse if this is another."""
        own = {name: value for name, (_, value) in self._known.items()}
        if changed := [
            name for name, value in fingerprint["hashes"].items() if own.get(name) != value
        ]:
            first = changed[0].replace(".base_layer", "")
            raise RelitError(
                f"the adapters were trained on another base than {source} is now: "
                f"{len(changed):,} weights differ, such as {first}. Restore that base"
            )
        self._known = {name: self._known[name] for name in fingerprint["hashes"]}
        if fingerprint["rounded"] and not self._is_rounded:
            for layer in self._frozen_layers(network):
                for weight in layer.parameters(recurse=False):
                    weight.data = weight.data.bfloat16().to(weight.dtype)
            self._is_rounded = True

    def hold_in(self, network: Any, dtype: torch.dtype) -> None:
        """Cast the frozen layers. Those that train stay float32, and cast at their edges."""
        self.weights(network)
        if dtype == self.dtype == torch.float32:
            return
        self.dtype, self._is_rounded = dtype, True
        frozen, body = self._frozen_layers(network), set(network.base_model.modules())
        for layer in _plain_layers(network):
            for weight in layer.parameters(recurse=False):
                if weight.dtype != (wanted := dtype if layer in frozen else torch.float32):
                    weight.data = weight.data.to(wanted)
            for handle in vars(layer).pop("_casts", ()):
                handle.remove()
            if layer not in frozen and dtype != torch.float32:
                # Autocast would do this, but `generate` and the start-up probe run without it.
                casts = [layer.register_forward_pre_hook(_widen)]
                if layer in body and layer is not network.get_output_embeddings():
                    casts.append(layer.register_forward_hook(_narrow))
                vars(layer)["_casts"] = casts

    def _frozen_layers(self, network: nn.Module) -> set[nn.Module]:
        # A freeze callback may hold a head still for a while, which does not make it the base's.
        self._trained |= {name for name, w in _weights(network).items() if w.requires_grad}
        trained = {w for name, w in _weights(network).items() if name in self._trained}
        layers = _plain_layers(network)
        return {layer for layer in layers if trained.isdisjoint(layer.parameters(recurse=False))}


def _weights(network: nn.Module) -> dict[str, nn.Parameter]:
    return dict(network.named_parameters(remove_duplicate=False))


def _plain_layers(network: nn.Module) -> list[nn.Module]:
    """Those with weights of their own, apart from the adapters, which peft casts for."""
    wrappers = adapter_layers(network).values()
    adapters = {part for layer in wrappers for part in layer.modules()}
    adapters -= {part for layer in wrappers for part in layer.get_base_layer().modules()}
    return [m for m in network.modules() if m not in adapters and list(m.parameters(recurse=False))]


def _hash(weight: Tensor) -> str:
    progress.advanced()
    values = values_of(weight).cpu().float().contiguous().numpy()
    return xxhash.xxh3_64_hexdigest(values.data)


def _widen(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(x.float() if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs)


def _narrow(layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
    return output.bfloat16() if torch.is_tensor(output) else output
