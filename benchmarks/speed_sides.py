"""The sides that speed.py compares. Each has a process of its own, and works only in its turn."""

import json
import resource
import sys
from pathlib import Path

import datasets
import lightning
import transformers as hf


class Turns:
    """A side's end of its pipe to the process that hands out the turns."""

    def __init__(self, pipe, clock):
        self._pipe, self._clock = pipe, clock
        self._started = 0.0

    def start(self):
        self._started = self._clock()

    def hand_over(self, texts=()):
        """Report this turn's seconds, the peak GiB so far and any texts, and await the next."""
        seconds = self._clock() - self._started
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        self._pipe.send((seconds, peak, texts))
        self._pipe.recv()
        self.start()


def parts(rows, rounds):
    size = len(rows) // rounds
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def run_trainer(work, rounds, bf16, folder, turns):
    class Steps(hf.TrainerCallback):
        def on_step_end(self, *_, **__):
            turns.hand_over()

        on_train_begin = on_step_end

    options = dict(  # noqa: C408
        output_dir=str(folder),
        per_device_train_batch_size=work.batch_size,
        per_device_eval_batch_size=work.batch_size,
        num_train_epochs=1,
        optim="adamw_torch_fused",
        train_sampling_strategy="sequential",
        bf16=bf16,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = (sft_trainer if work.lora else stock_trainer)(work, options)
    trainer.remove_callback(hf.PrinterCallback)
    if work.decode is None:
        trainer.add_callback(Steps())
        trainer.train()
        return
    turns.hand_over()
    for records, examples in zip(
        parts(work.records, rounds), parts(work.examples, rounds), strict=True
    ):
        predictions = trainer.predict(examples, **work.generation).predictions
        turns.hand_over(work.decode(records, predictions))


def stock_trainer(work, options):
    kind = hf.Seq2SeqTrainer if work.generation else hf.Trainer
    arguments = hf.Seq2SeqTrainingArguments(predict_with_generate=bool(work.generation), **options)
    return kind(work.model(), arguments, work.collator, work.examples)


def sft_trainer(work, options):
    import peft
    import trl

    return trl.SFTTrainer(
        work.model(),
        trl.SFTConfig(gradient_checkpointing=False, max_length=None, **options),
        train_dataset=datasets.Dataset.from_list(work.examples),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", **work.lora),
    )


def run_relit(checkout, work, rounds, bf16, folder, turns):
    sys.path.insert(0, str(checkout))
    from relit import callbacks

    if not Path(callbacks.__file__).resolve().is_relative_to(checkout):
        raise SystemExit(f"{checkout} is not a checkout of relit")

    class Steps(lightning.Callback):
        def on_train_batch_end(self, *_):
            turns.hand_over()

        on_train_start = on_train_batch_end

        def on_test_start(self, *_):
            turns.start()  # Trainer, too, is given its examples tokenised.

    def new_trainer(root):
        return lightning.Trainer(
            default_root_dir=root,
            max_epochs=1,
            accelerator="cpu",
            devices=1,
            gradient_clip_val=1.0,  # As Trainer does.
            precision="bf16-mixed" if bf16 else "32-true",
            callbacks=[callbacks.Requeue(), Steps()],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )

    module = work.module()
    if work.decode is None:
        data = work.datamodule(train=unshuffled(work.records), batch_size=work.batch_size)
        new_trainer(folder).fit(module, data)
        return
    turns.hand_over()
    for number, records in enumerate(parts(work.records, rounds)):
        data, root = work.datamodule(test=records, batch_size=work.batch_size), folder / str(number)
        new_trainer(root).test(module, data, verbose=False)
        turns.hand_over(predicted_texts(root / "test"))


def unshuffled(records):
    """The records, placed so that relit's shuffle brings them back into the given order."""
    try:
        from relit.datamodules.pipeline.order import epoch_order
    except ImportError:  # The baseline may be the first release.
        from relit.datamodules._order import epoch_order
    return [records[at] for at in epoch_order(len(records), 0, 0).argsort()]


def predicted_texts(folder):
    (path,) = folder.glob("predictions.json*")
    with path.open(encoding="utf-8") as file:
        if path.suffix == ".json":
            return list(json.load(file).values())
        return [json.loads(line)["prediction"] for line in file]
