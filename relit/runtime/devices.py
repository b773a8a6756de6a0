"""What NVIDIA's cards can do at best, and how torch is set to multiply float32 matrices."""

import re

import torch

# Dense TFLOP/s, by the name that the driver gives: in 16 bits, in TF32, and in float32. Each is in
# Lightning's table or TRL's, and None is in neither. Lightning's own look-up would not do, as it
# takes an L40S for an L4, and for some cards gives the doubled figure of sparse weights.
_PEAKS: dict[str, tuple[float | None, ...]] = {
    r"\bB200$": (2250, None, None),
    r"\bH[12]00 NVL$": (835, None, None),
    r"\bH100 PCIe$": (756, 378, 51.2),
    r"\bH100 80GB HBM3$|\bH200$": (989.4, 494.7, 66.9),
    r"\bA100[- ].*(GB|PCIe)$": (312, 156, 19.5),
    r"\bL40S$": (362, None, None),
    r"\bL40$": (181, 90.5, 90.5),
    r"\bL4$": (121, 60, 30.3),
    r"\bA10$": (125, 62.5, 31.2),
    r"\bRTX A6000$": (154.85, 77.4, 38.7),
    r"\bV100-SXM2": (125, 15.7, 15.7),
    r"\bT4$": (65, 8.1, 8.1),
}


def peak_flops(device: torch.device, precision: str) -> float | None:
    """FLOPs per second under one of Lightning's precisions, or None if they are not known."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    peaks = next((peaks for pattern, peaks in _PEAKS.items() if re.search(pattern, name)), None)
    if peaks is None or not precision.startswith(("16", "bf16", "32")):
        return None
    half, tf32, full = peaks
    peak = half if "16" in precision else tf32 if matmul_precision(device) == "tf32" else full
    return None if peak is None else 1e12 * peak


def matmul_precision(device: torch.device) -> str:
    """The type that float32 products may round their inputs to."""
    # `get_float32_matmul_precision` would raise in a program that sets these attributes itself.
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    chosen = backend.matmul.fp32_precision
    return "float32" if chosen in ("none", "ieee") else chosen


def has_bfloat16_cores(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
