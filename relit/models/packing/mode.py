"""Makes a transformers model treat its one row as several examples, for the length of a call."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function, sdpa_mask

from relit.models.packing.attention import PackedMask, packed_attention_by_head
from relit.models.packing.layout import PackedLayout, PaddedRows
from relit.models.packing.windows import sliding_window

_IMPLEMENTATION = "relit_packed"
# The row being run, and the source row that it cross-attends to.
_layouts: ContextVar[tuple[PackedLayout, PackedLayout | None]] = ContextVar("layouts")
# Options that alter scores in ways too slight, or too far off, for a short probe to notice.
_UNSUPPORTED_OPTIONS = ("softcap", "s_aux", "alibi")
_UNSUPPORTED_SETTINGS = ("attn_temperature_tuning",)
# Where transformers' layers and torch's CheckpointWrapper keep their checkpoint function.
_CHECKPOINT_FUNCTIONS = ("_gradient_checkpointing_func", "checkpoint_fn")
_WATCHED = ("config", "has_relative_attention_bias", *_CHECKPOINT_FUNCTIONS)
# Most of a network's modules are of these kinds, and have none of those.
_PLAIN_LAYERS = frozenset({nn.Linear, nn.Dropout, nn.LayerNorm, nn.Embedding})


class CannotPack(Exception):
    """The model does something that a packed row would get wrong."""


@contextmanager
def packing_mode(
    model: nn.Module, layout: PackedLayout, source: PackedLayout | None = None
) -> Iterator[None]:
    """Within this block the model attends per example; afterwards it is as it was."""
    configs = {}
    with ExitStack() as undo:
        undo.callback(_layouts.reset, _layouts.set((layout, source)))
        for module in _parts_to_change(model):
            attributes = vars(module)
            if isinstance(config := attributes.get("config"), PreTrainedConfig):
                configs[id(config)] = config
            for name in _CHECKPOINT_FUNCTIONS:
                if checkpoint := attributes.get(name):
                    mode = partial(packing_mode, model, layout, source)
                    _replace(undo, module, name, partial(_checkpoint_in, mode, checkpoint))
            if "has_relative_attention_bias" in attributes:
                if not _takes_position_bias(type(module).forward):
                    raise CannotPack("each of its layers builds a position bias for the whole row")
                # Later layers are handed the first one's bias.
                if attributes["has_relative_attention_bias"] or not attributes.get("layer_idx"):
                    hook = partial(_supply_relative_bias, layout)
                    undo.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            if isinstance(table := module._modules.get("embed_positions"), nn.Embedding):
                hook = partial(_supply_positions, layout)
                undo.enter_context(table.register_forward_pre_hook(hook, with_kwargs=True))
        if not configs:
            raise CannotPack("it is not a transformers model")
        for config in configs.values():
            for name in _UNSUPPORTED_SETTINGS:
                if vars(config).get(name):
                    raise CannotPack(f"it uses {name}")
            _replace(undo, config, "_attn_implementation_internal", _IMPLEMENTATION)
        yield


def packed_inputs(model: nn.Module, rows: PaddedRows) -> dict[str, Tensor]:
    """The [1, tokens] arguments of a model that takes `position_ids`."""
    inputs = rows.packed()
    positions = rows.layout.positions
    embeddings: Any = getattr(getattr(model, "base_model", model), "embeddings", None)
    if hasattr(embeddings, "create_position_ids_from_input_ids"):
        # RoBERTa's kin count from the padding id, and skip that id even within the text.
        padded = embeddings.create_position_ids_from_input_ids(rows.ids, embeddings.padding_idx)
        positions = rows.layout.pack(padded)
    # Given no mask, transformers searches the positions for boundaries, and waits for the device.
    mask = torch.ones_like(inputs["input_ids"])
    return {**inputs, "position_ids": positions[None], "attention_mask": mask}


def _parts_to_change(model: nn.Module) -> list[nn.Module]:
    """The modules that `packing_mode` may have to touch, each once.

    They are looked for at every call, as a network can be changed between calls. This walk is
    several times quicker than `model.modules()`, which builds every module's name.
    """
    found = []
    seen: set[nn.Module | None] = {None}
    parts: list[Any] = [model]
    for part in parts:
        if type(part) not in _PLAIN_LAYERS and part not in seen:
            seen.add(part)
            parts += part._modules.values()
            if "embed_positions" in part._modules or not vars(part).keys().isdisjoint(_WATCHED):
                found.append(part)
    return found


@cache
def _takes_position_bias(forward: Callable) -> bool:
    return "position_bias" in inspect.signature(forward).parameters


def _replace(undo: ExitStack, owner: object, name: str, value: object) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _checkpoint_in(
    mode: Callable[[], Any], checkpoint: Callable, layer: Callable, /, *args: Any, **kwargs: Any
) -> Any:
    """Checkpoint a layer so that backward, which runs after the block, recomputes it packed."""
    calls = 0

    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal calls
        calls += 1
        if calls == 1:
            return layer(*args, **kwargs)
        with mode():
            return layer(*args, **kwargs)

    return checkpoint(run, *args, **kwargs)


def _supply_relative_bias(
    layout: PackedLayout, attention: Any, args: tuple, kwargs: dict[str, Any]
) -> tuple[tuple, dict[str, Any]]:
    """Give T5's kin a bias the size of one example. They would build one the size of the row."""
    if kwargs.get("position_bias") is None:
        if attention.has_relative_attention_bias:
            bias = attention.compute_bias(layout.longest, layout.longest).contiguous()
        else:
            bias = torch.empty(0, device=layout.device)  # None would be replaced with zeros
        kwargs = {**kwargs, "position_bias": bias}
    return args, kwargs


def _supply_positions(
    layout: PackedLayout, table: nn.Module, args: tuple, kwargs: dict[str, Any]
) -> tuple[tuple, dict[str, Any]]:
    """Restart the positions of BART's kin, whose `forward` takes none, at each example."""
    given = kwargs.get("position_ids")
    positions = layout.positions if given is None else layout.positions.view_as(given)
    return args, {**kwargs, "position_ids": positions}


@torch.compiler.disable
def _make_mask(
    *, mask_function: Callable, local_size: int | None = None, use_vmap: bool = False, **_: Any
) -> PackedMask:
    queries, source = _layouts.get()
    if mask_function is bidirectional_mask_function:
        return PackedMask(queries, source or queries)
    if mask_function is causal_mask_function:
        return PackedMask(queries, queries)
    if local_size is None or use_vmap:
        raise CannotPack("it builds its own attention mask")
    if queries.longest <= local_size:
        return PackedMask(queries, queries)
    if window := sliding_window(mask_function, local_size):
        return PackedMask(queries, queries, window=window)
    pattern = sdpa_mask(
        batch_size=1,
        q_length=queries.longest,
        kv_length=queries.longest,
        mask_function=mask_function,
        allow_is_causal_skip=False,
        device=queries.device,
    )
    return PackedMask(queries, queries, pattern)


@torch.compiler.disable  # traced, it would be compiled again for every list of lengths
def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """[1, heads, tokens, width] -> [1, tokens, heads, width], as transformers expects."""
    if not isinstance(attention_mask, PackedMask):
        raise CannotPack("it builds its own attention mask")
    for name in _UNSUPPORTED_OPTIONS:
        if options.get(name) is not None:
            raise CannotPack(f"its attention uses {name}")
    if position_bias is not None and position_bias.numel() == 0:
        position_bias = None
    if position_bias is not None and position_bias.shape[-1] != attention_mask.keys.longest:
        raise CannotPack("its position bias spans the whole row")
    output = packed_attention_by_head(
        query,
        key,
        value,
        attention_mask,
        causal=bool(getattr(module, "is_causal", True)) if is_causal is None else is_causal,
        dropout=dropout,
        scale=scaling,
        bias=position_bias,
    )
    return output, None


AttentionInterface.register(_IMPLEMENTATION, _attend)
AttentionMaskInterface.register(_IMPLEMENTATION, _make_mask)
