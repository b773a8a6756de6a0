"""torch's FlashAttention kernel, on examples of different lengths laid end to end.

The operator is called directly, not through `torch.nn.attention.varlen.varlen_attn`. That wrapper
takes no dropout, shares no key heads in torch 2.11, and from 2.14 may choose cuDNN, whose backward
pass is never deterministic. The operator's is, under `torch.use_deterministic_algorithms(True)`.
"""

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from relit.models.packing.layout import PackedLayout

# How many keys a query sees before and after its own position, inclusive.
SlidingWindow = tuple[int, int]

_DTYPES = (torch.float16, torch.bfloat16)
_MAX_WIDTH = 256
# The kernel reads 16 bytes at a time.
_ALIGNMENT = 8


@cache
def is_available(device: torch.device) -> bool:
    return (
        device.type == "cuda"
        and torch.version.hip is None
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def accepts(device: torch.device, dtype: torch.dtype, width: int) -> bool:
    return dtype in _DTYPES and width <= _MAX_WIDTH and is_available(device)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    queries: PackedLayout,
    keys: PackedLayout,
    *,
    causal: bool = False,
    window: SlidingWindow | None = None,
    dropout: float = 0.0,
    scale: float | None = None,
) -> Tensor:
    """[tokens, heads, width] in and out, all of one 16-bit type.

    Keys and values may have fewer heads than queries, and values another width. `causal` and
    `window` are for self-attention.
    """
    query_width, value_width = query.shape[2], value.shape[2]
    width = -(-max(query_width, value_width) // _ALIGNMENT) * _ALIGNMENT
    reach = {"window_size_left": window[0], "window_size_right": window[1]} if window else {}
    output = torch.ops.aten._flash_attention_forward.default(
        _aligned(query, query_width, width),
        _aligned(key, query_width, width),
        _aligned(value, value_width, width),
        queries.boundaries,
        keys.boundaries,
        max(queries.longest, 2),  # An upper bound. 1 would select a path meant for decoding.
        keys.longest,
        dropout,
        causal,
        False,  # return_debug_mask
        scale=query_width**-0.5 if scale is None else scale,
        **reach,
    )[0]
    return (output if width == value_width else output[..., :value_width]).contiguous()


def _aligned(heads: Tensor, width: int, wanted: int) -> Tensor:
    """Widen heads with zeros, which change no score. A view that the kernel can read stays one."""
    if width < wanted:
        heads = pad(heads, (0, wanted - width))
    token_stride, head_stride, stride = heads.stride()
    if stride == 1 and not (token_stride | head_stride | int(heads.storage_offset())) % _ALIGNMENT:
        return heads
    return heads.clone(memory_format=torch.contiguous_format)
