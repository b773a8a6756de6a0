"""Keeps out the kernels that transformers would download from the hub and run.

Compute nodes often cannot reach the hub. Where they can, transformers swaps kernels at each call of
`train` and `eval`, which Lightning bypasses: kernels with no backward would stay in for training.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from torch import nn
from transformers import PreTrainedModel
from transformers.integrations import hub_kernels

from relit.runtime.errors import RelitError
from relit.runtime.log import log


def remove_hub_kernels(network: nn.Module) -> None:
    """Give a ready network its own layers back, as if loaded with `use_kernels=False`."""
    for model in network.modules():
        if isinstance(model, PreTrainedModel) and model.use_kernels:
            name = type(model).__name__
            if not hasattr(model, "reset_kernels"):  # Older versions cannot take them out.
                raise RelitError(f"{name} has hub kernels; load it with use_kernels=False")
            if getattr(model, "kernel_config", None) is not None:
                log.warning(f"{name} runs without the hub kernels of its kernel_config")
            model.reset_kernels()


@contextmanager
def refusing_hub_kernels() -> Iterator[None]:
    """Stop the downloads that `use_kernels=False` does not.

    A stored config can name a kernel as its attention, and a few models, such as RWKV, fetch one
    as they are built. Those carry on without it.
    """

    def refuse(name: str, *_: Any, **__: Any) -> None:
        raise RelitError(
            f"the model asks for the kernel {name}, and relit runs no code from the hub; "
            "remove attn_implementation from its config"
        )

    with mock.patch.object(hub_kernels, "get_kernel_hub", refuse, create=True):
        yield
