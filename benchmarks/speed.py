"""relit against Hugging Face's Trainer: the same examples, batch size, precision and optimiser.

python benchmarks/speed.py DATA [WORK ...] [--rounds 3] [--batches 4] [--bf16]

DATA holds squad/, wmt14/, wikitext2/ and photos/, as speed_works.py reads them. The work
chat-lora needs `pip install trl`.
"""

import argparse
import json
import logging
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import lightning
import torch
import transformers as hf
from speed_works import WORKS
from torch.utils.flop_counter import FlopCounterMode

from relit.callbacks import Requeue
from relit.datamodules.pipeline.order import epoch_order
from relit.models.cpu import kernels


class Stopwatch:
    def start(self):
        self.started = self._now()

    def stop(self):
        self.seconds = self._now() - self.started
        if torch.cuda.is_available():
            self.peak_gib = torch.cuda.max_memory_allocated() / 2**30
        else:
            self.peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20

    def after_step(self, step):
        (self.start if step == 1 else self.stop)()  # The first step is a warm-up.

    def _now(self):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()


class TimeTrainer(Stopwatch, hf.TrainerCallback):
    def on_step_end(self, arguments, state, *others, **options):
        self.after_step(state.global_step)


class TimeRelit(Stopwatch, lightning.Callback):
    def on_train_batch_end(self, trainer, *arguments):
        self.after_step(trainer.global_step)

    def on_test_start(self, *arguments):
        self.start()


def run_trainer(work, folder, bf16):
    """Give seconds, peak memory, and for an evaluation the texts."""
    watch = TimeTrainer()
    options = dict(  # noqa: C408
        output_dir=folder,
        per_device_train_batch_size=work.batch_size,
        per_device_eval_batch_size=work.batch_size,
        num_train_epochs=1,
        optim="adamw_torch_fused",
        train_sampling_strategy="sequential",
        bf16=bf16,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    if work.lora:
        trainer = sft_trainer(work, options, watch)
    else:
        kind = hf.Seq2SeqTrainer if work.generation else hf.Trainer
        arguments = hf.Seq2SeqTrainingArguments(
            predict_with_generate=bool(work.generation), **options
        )
        trainer = kind(work.model(), arguments, work.collator, work.examples, callbacks=[watch])
    trainer.remove_callback(hf.PrinterCallback)
    if work.decode is None:
        trainer.train()
        return watch.seconds, watch.peak_gib, None
    watch.start()
    texts = work.decode(trainer.predict(work.examples, **work.generation).predictions)
    watch.stop()
    return watch.seconds, watch.peak_gib, texts


def sft_trainer(work, options, watch):
    import datasets
    import peft
    import trl

    return trl.SFTTrainer(
        work.model(),
        trl.SFTConfig(gradient_checkpointing=False, max_length=None, **options),
        train_dataset=datasets.Dataset.from_list(work.examples),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", **work.lora),
        callbacks=[watch],
    )


def run_relit(work, folder, bf16):
    watch = TimeRelit()
    trainer = lightning.Trainer(
        default_root_dir=folder,
        max_epochs=1,
        devices=1,
        gradient_clip_val=1.0,  # As Trainer does.
        precision="bf16-mixed" if bf16 else "32-true",
        callbacks=[Requeue(), watch],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    if work.decode is None:
        # Placed so that relit's shuffle brings them back into the given order.
        records = [work.records[at] for at in epoch_order(len(work.records), 0, 0).argsort()]
        trainer.fit(work.module(), work.datamodule(train=records, batch_size=work.batch_size))
        return watch.seconds, watch.peak_gib, None
    data = work.datamodule(test=work.records, batch_size=work.batch_size)
    trainer.test(work.module(), data, verbose=False)
    watch.stop()
    (path,) = Path(folder, "test").glob("predictions.json*")
    with path.open(encoding="utf-8") as file:
        if path.suffix == ".json":
            texts = list(json.load(file).values())
        else:
            texts = [json.loads(line)["prediction"] for line in file]
    return watch.seconds, watch.peak_gib, texts


CONTENDERS = {"Trainer": run_trainer, "relit": run_relit}


def load(options, name):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    hf.logging.disable_progress_bar()
    return WORKS[name](options.data, options.batches)


def measure(options, name, contender):
    with tempfile.TemporaryDirectory() as folder:
        return CONTENDERS[contender](load(options, name), folder, options.bf16)


def describe(options, name):
    """The number of timed examples, and their useful FLOPs."""
    work = load(options, name)
    examples = list(work.examples)[0 if work.decode else work.batch_size :]
    if work.generation or work.lora:
        return len(examples), None
    model = work.model()
    model.set_attn_implementation("eager")  # The counter does not see into the fused kernel.
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        for example in examples:  # One at a time, so with no padding.
            model(**{key: torch.as_tensor(value)[None] for key, value in example.items()})
    passes = 1 if work.decode else 3  # Backward costs twice as much as forward.
    return len(examples), passes * counter.get_total_flops()


def matmul_rate(bf16):
    """The best FLOPs per second that either of torch's libraries reaches on large matrices."""
    device, size = ("cuda", 8192) if torch.cuda.is_available() else ("cpu", 2048)
    matrix = torch.randn(size, size, device=device, dtype=torch.bfloat16 if bf16 else None)
    watch, seconds = Stopwatch(), []
    for product in [torch.nn.functional.linear, kernels.linear] * 10:
        watch.start()
        product(matrix, matrix)
        watch.stop()
        seconds.append(watch.seconds)
    return 2 * size**3 / min(seconds)


def report(name, runs, examples, flops, limit):
    median = {who: statistics.median(run[0] for run in own) for who, own in runs.items()}
    print(f"\n{name}, {examples} examples: per second (range), relit's ratio, peak GiB")
    for who, own in runs.items():
        seconds, peaks, _ = zip(*own, strict=True)
        spread = f"({examples / max(seconds):.2f}-{examples / min(seconds):.2f})"
        ratio = median[who] / median["relit"]
        print(f"  {who:8}{examples / median[who]:7.2f} {spread:16}{ratio:5.2f}x {max(peaks):6.2f}")
    if flops:
        share = flops / median["relit"] / limit
        print(f"  relit's useful FLOPs are {share:.0%} of the limit, {limit / 1e9:.0f} GFLOP/s")
    if texts := runs["relit"][0][2]:
        same = sum(a == b for a, b in zip(texts, runs["Trainer"][0][2], strict=True))
        print(f"  {same} of {len(texts)} texts equal Trainer's")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("works", nargs="*", default=list(WORKS), help=", ".join(WORKS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batches", type=int, default=4)
    parser.add_argument("--bf16", action="store_true")
    options = parser.parse_args()
    # A process for each run, so that none inherits another's memory or warmed caches.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["relit.lit_modules", "relit.datamodules", "transformers.trainer"]
    )
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        print(f"{torch.get_num_threads()} threads")
        limit = 0.0
        for name in options.works:
            # Again for each work, as a shared machine has slow spells.
            limit = max(limit, pool.submit(matmul_rate, options.bf16).result())
            examples, flops = pool.submit(describe, options, name).result()
            runs = {who: [] for who in CONTENDERS}
            for who in [*CONTENDERS] * options.rounds:
                runs[who].append(pool.submit(measure, options, name, who).result())
            report(name, runs, examples, flops, limit)
            sys.stdout.flush()


if __name__ == "__main__":
    main()
