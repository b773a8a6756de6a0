"""Training speed on a card, beside Hugging Face's Trainer on the very same uneven batches.

python -m benchmarks.gpu [WORKLOAD ...] [--rounds 2] [--steps 12] [--batch_size N] [--compile]

Nothing is downloaded or read. Both sides get bf16-mixed, TF32, fused AdamW, clipping and four
loader workers. Without a card it runs tiny on the pretend GPU, which only shows that it works.
"""

import argparse
import contextlib
import logging
import os
import statistics
import tempfile
import time
import warnings

import lightning
import torch
import transformers as hf

from relit.callbacks import Requeue
from relit.datamodules.pipeline.order import epoch_order
from relit.models.flops import WorkCounter
from relit.runtime.devices import peak_flops
from tests.gpu.workloads import WORKLOADS
from tests.support import card, pretend_gpu

# The aims on an H100 in bfloat16.
TARGET_RATIO, TARGET_PERCENT_OF_PEAK = 1.5, {"llama-1b": 45}
WARM_UP_STEPS = 4 if card.IS_REAL else 1
WORKERS = 4 if card.IS_REAL else 0


class Timed(Exception):
    """Ends a run at its last step, before anything is saved."""


class Stopwatch:
    def __init__(self, steps):
        self.last_step = WARM_UP_STEPS + steps
        self._started = None

    def after_step(self, step):
        if step == WARM_UP_STEPS and self._started is None:
            self._started = self._now()
        elif step == self.last_step:
            self.seconds = self._now() - self._started
            self.peak_gib = torch.cuda.max_memory_allocated() / 2**30
            raise Timed

    def _now(self):
        torch.cuda.synchronize()
        return time.perf_counter()


class TimeTrainer(Stopwatch, hf.TrainerCallback):
    def on_step_end(self, arguments, state, *others, **options):
        self.after_step(state.global_step)


class TimeRelit(Stopwatch, lightning.Callback):
    """Also counts the timed steps' work, which is the same on both sides."""

    def on_train_start(self, trainer, module):
        self._work = WorkCounter(module.model)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_step >= WARM_UP_STEPS:
            self._work.add(batch)

    def on_train_batch_end(self, trainer, *arguments):
        self.after_step(trainer.global_step)

    def on_exception(self, *arguments):
        if hasattr(self, "_work"):
            work = vars(self).pop("_work")  # It would keep the network alive.
            self.tokens, self.flops = work.tokens, work.flops()


def run_trainer(work, records, folder, options):
    watch = TimeTrainer(options.steps)
    arguments = hf.TrainingArguments(
        folder,
        per_device_train_batch_size=work.batch_size,
        gradient_accumulation_steps=work.accumulate,
        num_train_epochs=1,
        optim="adamw_torch_fused",
        train_sampling_strategy="sequential",
        bf16=card.IS_RECENT,
        fp16=not card.IS_RECENT,
        dataloader_num_workers=WORKERS,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    arguments._n_gpu = 1  # With several cards, Trainer would spread each batch over them.
    examples = [work.example(record) for record in records]
    trainer = hf.Trainer(work.network(), arguments, work.collator, examples, callbacks=[watch])
    trainer.remove_callback(hf.PrinterCallback)
    with contextlib.suppress(Timed):
        trainer.train()
    return watch


def run_relit(work, records, folder, options):
    watch = TimeRelit(options.steps)
    trainer = lightning.Trainer(
        default_root_dir=folder,
        accelerator="cuda",
        devices=1,
        precision=card.HALF,
        max_epochs=1,
        accumulate_grad_batches=work.accumulate,
        gradient_clip_val=1.0,
        callbacks=[Requeue(), watch],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    # Placed so that relit's shuffle brings them back into the given order.
    placed = [records[at] for at in epoch_order(len(records), 0, 0).argsort()]
    data = work.data(placed, batch_size=work.batch_size, num_workers=WORKERS, cache_dir=folder)
    with contextlib.suppress(Timed):
        trainer.fit(work.module(work.network(), compile=options.compile), data)
    return watch


CONTENDERS = {"Trainer": run_trainer, "relit": run_relit}


def fitting_batch_size(work):
    """The workloads are sized so that Trainer's padded batches fit in 80 GB."""
    if not card.IS_REAL:
        return 2
    gib = torch.cuda.get_device_properties(0).total_memory / 2**30
    return work.batch_size // (1 if gib > 70 else 4 if gib > 36 else 8)


def measure(work, options):
    """Each contender's stopwatches. They take turns, so that both meet the same conditions."""
    records = work.records((WARM_UP_STEPS + options.steps) * work.accumulate * work.batch_size)
    runs = {who: [] for who in CONTENDERS}
    for who in [*CONTENDERS] * options.rounds:
        card.free_memory()
        torch.cuda.reset_peak_memory_stats()
        with tempfile.TemporaryDirectory() as folder:
            try:
                runs[who].append(CONTENDERS[who](work, records, folder, options))
            except torch.OutOfMemoryError:
                print(f"  {who} ran out of memory; give a smaller --batch_size")
    return runs


def report(name, runs):
    if not all(runs.values()):
        return
    tokens, flops = runs["relit"][0].tokens, runs["relit"][0].flops
    seconds = {who: statistics.median(run.seconds for run in own) for who, own in runs.items()}
    for who, own in runs.items():
        rates = [tokens / run.seconds for run in own]
        print(
            f"  {who:8}{tokens / seconds[who]:10,.0f} real tokens/s "
            f"({min(rates):,.0f}-{max(rates):,.0f}), {max(run.peak_gib for run in own):.1f} GiB"
        )
    ratio = seconds["Trainer"] / seconds["relit"]
    print(f"  relit is {ratio:.2f}x as fast; the target on an H100 is {TARGET_RATIO}x")
    if peak := peak_flops(torch.device("cuda", 0), card.HALF):
        target = TARGET_PERCENT_OF_PEAK.get(name)
        aim = f"; the target on an H100 is {target}%" if target else ""
        print(f"  relit reaches {flops / seconds['relit'] / peak:.1%} of the peak FLOPs{aim}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=2 if card.IS_REAL else 1)
    parser.add_argument("--steps", type=int, default=12 if card.IS_REAL else 2)
    parser.add_argument("--batch_size", type=int, help="by default, one that fits the card")
    parser.add_argument("--compile", action="store_true", help="compile relit's layers")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    # relit's own warnings stay, as they tell of a slower path.
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    logging.getLogger("relit").setLevel(logging.WARNING)
    hf.logging.set_verbosity_error()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_float32_matmul_precision("high")
    print(f"{card.NAME}, torch {torch.__version__}, transformers {hf.__version__}, {card.HALF}")
    if not card.IS_REAL:
        print("There is no card: these are a CPU's times on tiny networks, and mean nothing.")
    with contextlib.nullcontext() if card.IS_REAL else pretend_gpu.active():
        for name in options.workloads:
            work = WORKLOADS[name]()
            work.batch_size = options.batch_size or fitting_batch_size(work)
            print(f"\n{name}, {work.accumulate} x {work.batch_size} examples a step", flush=True)
            report(name, measure(work, options))


if __name__ == "__main__":
    main()
