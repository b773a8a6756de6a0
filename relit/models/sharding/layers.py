"""Which parts of a module are gathered one at a time."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator

from torch import nn
from torch.nn.parameter import is_lazy
from transformers.modeling_layers import GradientCheckpointingLayer

from relit.runtime.errors import RelitError

_EXAMPLE = "as in ShardedStrategy(layers=['Block']), or in the module's _no_split_modules"


def find_layers(module: nn.Module, names: Collection[str] | None) -> list[nn.Module]:
    """The outermost parts of the named classes; by default, those that the networks name."""
    owner = type(module).__name__
    for name, weight in module.named_parameters():
        if is_lazy(weight) or not weight.dim():
            fault = "has no shape yet" if is_lazy(weight) else "is a scalar"
            raise RelitError(f"{name} {fault}, and cannot be sharded; give it a shape such as [1]")
    classes = {_class_name(part) for part in module.modules() if _has_weights(part)}
    if unknown := [name for name in names or () if name not in classes]:
        raise RelitError(
            f"{owner} has no layer of the class {unknown[0]}; those with weights are "
            f"{', '.join(sorted(classes - {owner}))}"
        )
    lists = (getattr(part, "_no_split_modules", None) or () for part in module.modules())
    declared = {name for listed in lists for name in listed}

    def is_layer(part: nn.Module) -> bool:
        name = _class_name(part)
        if names:
            return name in names
        # BERT's kin list their embeddings too, whose tables are read from outside.
        is_declared = name in declared and not name.endswith("Embeddings")
        return is_declared or isinstance(part, GradientCheckpointingLayer)

    if not (layers := list(dict.fromkeys(_outermost(module, is_layer)))):
        raise RelitError(
            f"found no layers to shard in {owner}; name the class of its repeated block, {_EXAMPLE}"
        )
    return layers


def own_weights(
    module: nn.Module, layers: list[nn.Module], only_matrices: bool
) -> dict[nn.Module, set[nn.Parameter]]:
    """The weights that are gathered with each layer. The rest stay gathered for a whole step.

    Args:
        module: All of the module, as a weight that is tied to one outside its layer is left out.
        layers: What `find_layers` gave.
        only_matrices: Leave out what autocast does not round: norms, biases and lookup tables.
    """
    inside = {part for layer in layers for part in layer.modules()}
    users = Counter(weight for layer in layers for weight in layer.parameters())
    for part in module.modules():
        if part not in inside or (only_matrices and isinstance(part, nn.Embedding)):
            users.update(part.parameters(recurse=False))
    return {
        layer: {w for w in layer.parameters() if users[w] == 1 and w.dim() > only_matrices}
        for layer in layers
    }


def _outermost(module: nn.Module, is_layer: Callable[[nn.Module], bool]) -> Iterator[nn.Module]:
    for part in module.children():
        if is_layer(part) and _has_weights(part):
            yield part
        else:
            yield from _outermost(part, is_layer)


def _has_weights(part: nn.Module) -> bool:
    is_container = isinstance(part, nn.ModuleList | nn.ModuleDict)
    return not is_container and next(part.parameters(), None) is not None


def _class_name(part: nn.Module) -> str:
    return type(part).__name__
