"""What a step asks of the host, which sets the pace when a GPU trains a small model.

python -m benchmarks.host_cost [MODEL ...] [--steps 100] [--rounds 20]

The networks have their real depth and a width of 16, so that arithmetic hardly counts. Operators
are counted in bf16 on the tests' pretend GPU. Time is CPU time on the code that a GPU would run,
with each attention kernel replaced by a copy, for relit and for Trainer alike.
"""

import argparse
import contextlib
import logging
import multiprocessing
import statistics
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from unittest import mock

import datasets
import lightning
import torch
import transformers as hf

from relit.callbacks import Requeue
from relit.datamodules import CausalLMDataModule, QADataModule, Seq2SeqDataModule
from relit.lit_modules import CausalLMModule, QAModule, Seq2SeqModule, base
from relit.models.generation import generate
from relit.models.packing import attention, flash, flash_probe
from tests.support import pretend_gpu, tiny_causal, tiny_qa, tiny_seq2seq

BATCH_SIZE = 16
WARM_UP_STEPS = 2
NEW_TOKENS = 32


@dataclass
class Work:
    """relit takes `records`, and the stock model the same as `examples`."""

    config: dict
    auto_class: type
    module_class: type
    datamodule_class: type
    tokenizer: hf.PreTrainedTokenizerBase
    records: list
    examples: list
    collator: Callable

    def network(self):
        torch.manual_seed(0)
        config = hf.AutoConfig.for_model(**self.config, vocab_size=len(self.tokenizer))
        return self.auto_class.from_config(config)


def distilbert(count):
    tokenizer, records = tiny_qa.tokenizer(), tiny_qa.questions(count)
    examples = [
        {"input_ids": tokenizer(r["question"], r["context"]).input_ids}
        | {"start_positions": 5, "end_positions": 5}
        for r in records
    ]
    return Work(
        {"model_type": "distilbert", "dim": 16, "hidden_dim": 32, "n_heads": 2, "n_layers": 6},
        *(hf.AutoModelForQuestionAnswering, QAModule, QADataModule),
        *(tokenizer, records, examples, hf.DataCollatorWithPadding(tokenizer)),
    )


def t5(count):
    tokenizer, records = tiny_seq2seq.tokenizer("t5"), tiny_seq2seq.pairs(count)
    examples = [dict(tokenizer(r["source"], text_target=r["target"])) for r in records]
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_heads": 2, "num_layers": 6}
    return Work(
        {"model_type": "t5", "decoder_start_token_id": 0, "eos_token_id": 2} | sizes,
        *(hf.AutoModelForSeq2SeqLM, Seq2SeqModule, Seq2SeqDataModule),
        *(tokenizer, records, examples, hf.DataCollatorForSeq2Seq(tokenizer)),
    )


def gpt2(count):
    tokenizer = tiny_causal.tokenizer()
    rows = [[*tiny_causal.ids_of(text), 2] for text in tiny_causal.texts(count)]
    records, examples = [{"tokens": row} for row in rows], [{"input_ids": row} for row in rows]
    sizes = {"n_embd": 16, "n_head": 2, "n_layer": 6, "bos_token_id": 0, "eos_token_id": 0}
    return Work(
        {"model_type": "gpt2"} | sizes,
        *(hf.AutoModelForCausalLM, CausalLMModule, CausalLMDataModule),
        *(tokenizer, records, examples, hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)),
    )


WORKS = {"DistilBERT": distilbert, "T5": t5, "GPT-2": gpt2}


def fit_relit(work, after_step, **options):
    class Report(lightning.Callback):
        def on_train_batch_end(self, *_):
            after_step()

    with tempfile.TemporaryDirectory() as folder:
        trainer = lightning.Trainer(
            default_root_dir=folder,
            max_epochs=1,
            devices=1,
            gradient_clip_val=1.0,  # As Trainer does.
            callbacks=[Requeue(), Report()],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **options,
        )
        data = work.datamodule_class(train=work.records, batch_size=BATCH_SIZE)
        trainer.fit(work.module_class(work.network(), tokenizer=work.tokenizer), data)


def fit_trainer(work, after_step):
    class Report(hf.TrainerCallback):
        def on_step_end(self, *_, **__):
            after_step()

    with tempfile.TemporaryDirectory() as folder:
        arguments = hf.TrainingArguments(
            folder,
            per_device_train_batch_size=BATCH_SIZE,
            num_train_epochs=1,
            optim="adamw_torch_fused",
            use_cpu=True,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        examples = datasets.Dataset.from_list(work.examples)  # As transformers' scripts give them.
        trainer = hf.Trainer(
            work.network(), arguments, work.collator, examples, callbacks=[Report()]
        )
        trainer.remove_callback(hf.PrinterCallback)
        trainer.train()


def fit_stock(work, after_step):
    """The shortest loop that trains the stock model on the GPU."""
    network = work.network().cuda()
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    for start in range(0, len(work.examples), BATCH_SIZE):
        batch = work.collator(work.examples[start : start + BATCH_SIZE])
        with torch.autocast("cuda", torch.bfloat16):
            loss = network(**{name: values.cuda() for name, values in batch.items()}).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        after_step()


def operators(name):
    """The operators of one step on the device, by name: relit's, and the stock model's."""
    work = WORKS[name]((WARM_UP_STEPS + 2) * BATCH_SIZE)

    def count(fit):
        totals = []
        with pretend_gpu.active():
            fit(work, lambda: totals.append(Counter(pretend_gpu.ops)))
        return totals[WARM_UP_STEPS] - totals[WARM_UP_STEPS - 1]

    return count(partial(fit_relit, accelerator="cuda", precision="bf16-mixed")), count(fit_stock)


@contextlib.contextmanager
def as_on_a_gpu():
    """Take a GPU's branches on the CPU, with attention as one operator each way and no sums."""

    def forward(query, *_, **__):
        return query.clone(), *(torch.empty(0) for _ in range(4))

    def backward(grad, query, key, value, *_, **__):
        return grad.clone(), torch.zeros_like(key), torch.zeros_like(value)

    def sdpa_backward(grad, query, key, value, bias, *_, **__):
        return *backward(grad, query, key, value), None if bias is None else torch.zeros_like(bias)

    def sdpa(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **_):
        if attn_mask is not None and attn_mask.dtype == torch.bool:  # As torch does on a GPU.
            attn_mask = torch.where(attn_mask, 0.0, -torch.inf)
        fused = torch.ops.aten._scaled_dot_product_efficient_attention.default
        return fused(query, key, value, attn_mask, True, dropout_p, is_causal)[0]

    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", sdpa),
        mock.patch.multiple(
            attention, scaled_dot_product_attention=sdpa, _loops_cheaply=lambda _: False
        ),
        mock.patch.object(flash, "accepts", lambda *_: True),
        mock.patch.object(flash_probe, "_probe", lambda _: True),
        mock.patch.dict(flash_probe._verdicts),
        mock.patch.object(base, "runs_on_cpu", lambda _: False),
    ):
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        efficient = "_scaled_dot_product_efficient_attention"
        library.impl(efficient, lambda *arguments: forward(*arguments)[:4], "CPU")
        library.impl(f"{efficient}_backward", sdpa_backward, "CPU")
        yield


def step_seconds(work):
    """Each step's CPU time, for relit and for Trainer.

    The two take turns step by step, in a process each, so that a slow spell falls on both.
    """
    context = multiprocessing.get_context("fork")
    turns, results = (context.Semaphore(1), context.Semaphore(0)), context.SimpleQueue()

    def run(side, fit):
        clock = []

        def after_step():
            clock.append(time.process_time())
            turns[1 - side].release()
            turns[side].acquire()

        try:
            turns[side].acquire()
            with as_on_a_gpu():
                fit(work, after_step)
        finally:
            for _ in work.examples:  # The other side must not wait for one that has ended.
                turns[1 - side].release()
            results.put((side, [b - a for a, b in pairwise(clock[WARM_UP_STEPS:])]))

    fits = partial(fit_relit, accelerator="cpu"), fit_trainer
    processes = [context.Process(target=run, args=side) for side in enumerate(fits)]
    for process in processes:
        process.start()
    seconds = dict(results.get() for _ in processes)
    for process in processes:
        process.join()
    return seconds[0], seconds[1]


def token_seconds(rounds):
    """The CPU time of a sampled token in each round, for relit and for the stock `generate`."""
    network, prompts = gpt2(1).network().eval(), [[2, 3, 4, 5]] * BATCH_SIZE
    settings = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "pad_token_id": 0}

    def stock(network, prompts, settings):
        ids = torch.tensor(prompts)
        return network.generate(ids, attention_mask=torch.ones_like(ids), **settings).tolist()

    seconds = {generate: [], stock: []}
    for sampler in [*seconds] * rounds:
        started = time.thread_time()
        sampler(network, prompts, settings | {"do_sample": True})
        seconds[sampler].append((time.thread_time() - started) / NEW_TOKENS)
    return seconds.values()


def report(title, ours, theirs):
    low, ratio, high = statistics.quantiles(a / b for a, b in zip(ours, theirs, strict=True))
    medians = "".join(f"{1000 * statistics.median(side):8.1f}" for side in (ours, theirs))
    print(f"{title:44}{medians}   {ratio:.2f} ({low:.2f}-{high:.2f})", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(WORKS), help=", ".join(WORKS))
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=20, help="of sampling")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)

    print(f"{'':44}{'relit':>8}{'other':>8}   ratio (quartiles)")
    for name in options.models:
        work = WORKS[name](options.steps * BATCH_SIZE)
        report(f"{name}: ms a step, against Trainer", *step_seconds(work))
    report("GPT-2: ms a sampled token, against stock", *token_seconds(options.rounds))
    for name in options.models:
        relit, stock = (counts.total() for counts in operators(name))
        title = f"{name}: operators a step, against stock"
        print(f"{title:44}{relit:8}{stock:8}   {relit / stock:.2f}")


if __name__ == "__main__":
    main()
