"""The output layer of a transformers network that classifies texts or tokens."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from relit.runtime.errors import RelitError


def classes_of(network: nn.Module) -> tuple[str, ...]:
    names = getattr(getattr(network, "config", None), "id2label", None) or {}
    return tuple(str(names[index]) for index in sorted(names))


def name_outputs(network: Any, classes: Sequence[str] | None) -> None:
    config = network.config
    config.id2label = dict(enumerate(classes or ["score"]))
    config.label2id = {label: index for index, label in config.id2label.items()}


def start_output_layer(network: Any, classes: Sequence[str] | None) -> None:
    """Replace the last layer by an untrained one for these classes or, with None, for a score."""
    if classes is not None and len(classes) < 2:
        raise RelitError(f"the only classes are {list(classes)}: a classifier needs two or more")
    config, body = network.config, set(network.base_model.modules())
    body = set() if network in body else body
    layers = [
        (name, layer)
        for name, layer in network.named_modules()
        if isinstance(layer, nn.Linear) and layer not in body
    ]
    if not layers or layers[-1][1].out_features != config.num_labels:
        raise RelitError(
            f"{type(network).__name__} does not end in a linear layer over its classes"
        )
    name, old = layers[-1]
    name_outputs(network, classes)
    new = nn.Linear(old.in_features, config.num_labels, bias=old.bias is not None)
    network._init_weights(new)
    network.set_submodule(name, new.to(old.weight))
    config.problem_type = None  # transformers then infers its own loss from the labels.
    if hasattr(network, "num_labels"):  # Its own loss reshapes the logits by this.
        network.num_labels = config.num_labels


def classification_loss(logits: Tensor, labels: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """The sum over [examples, classes] of cross-entropy, or over [examples, 1] of squared error."""
    if logits.shape[1] == 1:
        return nn.functional.mse_loss(logits.float().squeeze(1), labels.float(), reduction="sum")
    return nn.functional.cross_entropy(
        logits.float(), labels, reduction="sum", label_smoothing=label_smoothing
    )
