"""Activation checkpointing: each layer runs again in backward, and keeps only its input."""

from typing import Any

from relit.runtime.errors import RelitError


def recompute_activations(network: Any) -> None:
    if not getattr(network, "supports_gradient_checkpointing", False):
        raise RelitError(f"{type(network).__name__} does not support activation_checkpointing")
    # transformers has renamed this method, and older releases have only the second name.
    enable = getattr(network, "activation_checkpointing_enable", None)
    (enable or network.gradient_checkpointing_enable)({"use_reentrant": False})
    # Only the reentrant kind needs this hook, and spawned ranks could not unpickle it.
    network.disable_input_require_grads()
