"""The card that the tests marked `gpu` run on: a real one if there is one, else the pretend one."""

import contextlib
import gc
import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor

import torch
from torch.profiler import ProfilerActivity, profile

from tests.support import pretend_gpu, processes

# cuBLAS reads it once, and a later test that asks for deterministic kernels would be too late.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

IS_REAL = torch.cuda.is_available() and not pretend_gpu.is_active()
NAME = torch.cuda.get_device_name() if IS_REAL else "the pretend GPU"
# Cards before the A100 have neither bfloat16 nor the variable-length kernel.
IS_RECENT = not IS_REAL or torch.cuda.get_device_capability() >= (8, 0)
HALF = "bf16-mixed" if IS_RECENT else "16-mixed"
_ATTENTION_OPERATORS = {
    "aten::_flash_attention_forward": "variable-length",
    "aten::scaled_dot_product_attention": "padded",
}


@contextlib.contextmanager
def runner():
    """Gives `run(function, *arguments)`, which calls it where there is a `cuda` device."""
    if IS_REAL:
        yield _call
        return
    # In a process of its own, because the pretend GPU changes torch for good.
    with ProcessPoolExecutor(1, processes.CONTEXT, _inherit, [dict(os.environ)]) as pool:
        yield lambda *call: pool.submit(_call, *call).result()


def _inherit(environment):
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)  # As in a fresh process on Linux.


def _call(function, *arguments):
    try:
        with contextlib.nullcontext() if IS_REAL else pretend_gpu.active():
            return function(*arguments)
    finally:
        torch.use_deterministic_algorithms(False)
        torch.set_float32_matmul_precision("highest")
        free_memory()


def free_memory():
    if IS_REAL:
        gc.collect()
        torch.cuda.empty_cache()


@contextlib.contextmanager
def recording_waits(places):
    """Add to `places` each line that makes the host wait for the card."""
    if not IS_REAL:
        pretend_gpu.syncs.clear()
        yield
        places += pretend_gpu.syncs
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [one for one in caught if "called a synchronizing" in str(one.message)]
    places += dict.fromkeys(f"{one.filename}:{one.lineno}" for one in waits)


@contextlib.contextmanager
def recording_attention(paths):
    """Add to the set `paths` each way in which attention runs."""
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        yield
    names = {event.name() for event in profiler.profiler.kineto_results.events()}
    paths |= {path for name, path in _ATTENTION_OPERATORS.items() if name in names}
