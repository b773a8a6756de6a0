"""A rank's memory and checkpoint under DDP and under ShardedStrategy, beside the manual's formula.

    python benchmarks/sharding.py [--ranks 3] [--precision bf16-mixed]
    python benchmarks/sharding.py --calculate   # The manual's table.

It runs on CPU ranks, and reads the heap from glibc.
"""

import argparse
import ctypes
import multiprocessing
import os
import socket
import tempfile
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig

from relit.callbacks.resume.checkpoint_files import AtomicCheckpointIO
from relit.datamodules import CausalLMDataModule
from relit.lit_modules import CausalLMModule
from relit.run.store.tensors import local, tensors_in
from relit.strategies import ShardedStrategy

TARGET = 0.45
MIB, GB = 2**20, 1e9
# Layers, width, inner width, heads and whether the head is tied, of Llama 3.2 1B and Llama 3.1.
LLAMAS = {"1B": (16, 2048, 8192, 32, True), "8B": (32, 4096, 14336, 32, False)}
LLAMAS["70B"] = (80, 8192, 28672, 64, False)
# The table assumes these, in bytes a second.
WRITING_PER_RANK, WRITING_IN_ALL = 0.25 * GB, 20 * GB


@dataclass
class Sizes:
    """Numbers of weights: in all, outside the layers, and in one layer."""

    total: int
    outer: int
    layer: int

    @classmethod
    def of(cls, config: Any) -> "Sizes":
        with torch.device("meta"):
            network = AutoModelForCausalLM.from_config(config)
        total, layers = network.num_parameters(), network.model.layers
        inside = sum(weight.numel() for weight in layers.parameters())
        return cls(total, total - inside, inside // len(layers))

    def state(self, ranks: int) -> float:
        return 16 * self.total / ranks

    def peak(self, ranks: int) -> float:
        return self.state(ranks) + 16 * (self.outer + self.layer)

    def part(self, ranks: int) -> float:
        return 12 * self.total / ranks


def calculate() -> None:
    print("| Model | GPUs | State, GB | Peak, GB | Part, GB | Save, s |\n" + "|---" * 6 + "|")
    for name, (depth, width, inner, heads, tied) in LLAMAS.items():
        config = LlamaConfig(
            vocab_size=128256,
            num_hidden_layers=depth,
            hidden_size=width,
            intermediate_size=inner,
            num_attention_heads=heads,
            num_key_value_heads=8,
            tie_word_embeddings=tied,
        )
        sizes = Sizes.of(config)
        for ranks in (8, 32, 128, 512):
            seconds = sizes.part(ranks) / min(WRITING_PER_RANK, WRITING_IN_ALL / ranks)
            cells = [f"{size(ranks) / GB:.2f}" for size in (sizes.state, sizes.peak, sizes.part)]
            print(f"| {name} | {ranks} | {' | '.join(cells)} | {seconds:.1f} |")


class _Heap(ctypes.Structure):
    _fields_ = [(f"field{number}", ctypes.c_size_t) for number in range(10)]


class HeapWatch:
    """The most bytes that the process has had allocated, beyond those that it began with."""

    def __init__(self) -> None:
        self._read = ctypes.CDLL(None).mallinfo2
        self._read.restype = _Heap
        self._base = self._peak = self._now()
        threading.Thread(target=self._watch, daemon=True).start()

    def _now(self) -> int:
        heap = self._read()
        return heap.field4 + heap.field7  # Mapped blocks, and those in use within the arenas.

    def _watch(self) -> None:
        while True:
            now = self._now()  # First, as `take` may run during this call.
            self._peak = max(self._peak, now)
            time.sleep(0.005)

    def take(self) -> float:
        """In MiB, since the last call."""
        peak, self._peak = max(self._peak, self._now()), 0
        return (peak - self._base) / MIB


def stored_mib(tensors: Iterable[Any]) -> float:
    storages = [local(tensor).untyped_storage() for tensor in tensors if tensor is not None]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()) / MIB


class Measure(Callback):
    def __init__(self) -> None:
        self.heap = HeapWatch()
        self.found: dict[str, float] = {}

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.found["peak to start"] = self.heap.take()

    def on_before_optimizer_step(self, trainer: Trainer, module: Any, optimizer: Any) -> None:
        weights = list(module.parameters())
        parts = {
            "weights": stored_mib(weights),
            "gradients": stored_mib(weight.grad for weight in weights),
            "optimiser": stored_mib(t for _, t in tensors_in([*optimizer.state.values()])),
        }
        self.found |= parts | {"state": sum(parts.values())}

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self.found["peak to train"] = self.heap.take()
        folder, start = Path(trainer.default_root_dir, "saved"), time.thread_time()
        trainer.save_checkpoint(folder / "last.ckpt")
        self.found["CPU ms to save"] = 1000 * (time.thread_time() - start)
        self.found["peak to save"] = self.heap.take()
        files = (path for path in folder.rglob("*") if path.is_file())
        self.found["largest file"] = max(path.stat().st_size for path in files) / MIB


def run_rank(rank: int, side: str, options: Any, folder: str, results: Any) -> None:
    os.environ["LOCAL_RANK"] = str(rank)
    torch.set_num_threads(1)
    measure = Measure()
    trainer = Trainer(
        accelerator="cpu",
        devices=options.ranks,
        strategy=ShardedStrategy() if side == "sharded" else "ddp",
        precision=options.precision,
        plugins=[AtomicCheckpointIO()],
        max_steps=2,
        accumulate_grad_batches=2,
        callbacks=[measure],
        default_root_dir=folder,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    with trainer.init_module():
        module = CausalLMModule(options.model, tokenizer="bytes")
    # Texts are short, so that activations, which sharding does not change, count for little.
    texts = [{"text": f"Text {number}"} for number in range(4 * options.ranks)]
    trainer.fit(module, CausalLMDataModule(texts, batch_size=1, cache_dir=folder))
    results.put(measure.found)


def run_side(side: str, options: Any) -> dict[str, float]:
    """Each figure's largest value on any rank."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    results = multiprocessing.get_context("fork").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        arguments = (side, options, folder, results)
        torch.multiprocessing.start_processes(
            run_rank, arguments, options.ranks, start_method="fork"
        )
    by_rank = [results.get() for _ in range(options.ranks)]
    return {name: max(found[name] for found in by_rank) for name in by_rank[0]}


def compare(options: Any) -> None:
    sizes, ranks = Sizes.of(AutoConfig.from_pretrained(options.model)), options.ranks
    formula = {"state": sizes.state, "peak to train": sizes.peak, "largest file": sizes.part}
    sharded, plain = (run_side(side, options) for side in ("sharded", "ddp"))
    print(f"{f'MiB on {ranks} ranks':18}{'DDP':>8}{'sharded':>9}{'share':>8}{'formula':>9}")
    for name, value in sharded.items():
        expected = f"{formula[name](ranks) / MIB:9.0f}" if name in formula else ""
        print(f"{name:18}{plain[name]:8.0f}{value:9.0f}{value / plain[name]:8.1%}{expected}")
    if ranks >= 3 and sharded["state"] > TARGET * plain["state"]:
        raise SystemExit(f"the sharded state is more than {TARGET:.0%} of DDP's")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="one like Llama")
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--precision", default="32-true")
    parser.add_argument("--calculate", action="store_true", help="print the manual's table")
    arguments = parser.parse_args()
    calculate() if arguments.calculate else compare(arguments)
