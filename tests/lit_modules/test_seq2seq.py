"""Seq2SeqModule in a plain Trainer, against transformers on one pair at a time."""

import json
import math
import pickle
from pathlib import Path

import pytest
import sacrebleu
import torch
from lightning import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from torchmetrics.text import TranslationEditRate, WordErrorRate
from transformers import DataCollatorForSeq2Seq

import relit
from relit import RelitError
from relit.callbacks import MinLRCosine
from relit.datamodules import Seq2SeqDataModule
from relit.lit_modules import Seq2SeqModule
from relit.metrics import BLEU
from tests.support import processes
from tests.support.resuming import TIMINGS
from tests.support.tiny_seq2seq import (
    DECODERS,
    END,
    SHAPES,
    alone,
    network,
    pairs,
    text_options,
    tokenizer,
)

SHORT = {"max_new_tokens": 6}
SAMPLING = SHORT | {"do_sample": True, "temperature": 5.0}
QUIET = dict.fromkeys(
    ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trainer(**options):
    return Trainer(**QUIET | processes.layout() | options)


def module(kind, dropout=0.0, **options):
    given = {"pretrained": network(kind, dropout), "tokenizer": tokenizer(kind)}
    return Seq2SeqModule(**given | {"generation": SHORT} | options)


def data(kind, **options):
    return Seq2SeqDataModule(**text_options(kind) | options)


def untimed(results):
    return {name: value for name, value in results[0].items() if not name.endswith(TIMINGS)}


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def prompt(kind, source):
    return tokenizer(kind)(f"reverse {source}" + (" =" if kind in DECODERS else "")).input_ids


def plain_loss(kind, model, records, smoothing=0.0):
    """The mean over all target tokens, from the stock model with no batching."""
    logits, targets = [], []
    for record in records:
        source = prompt(kind, record["source"])
        if kind in DECODERS:
            target = [*tokenizer(kind)(record["target"], add_special_tokens=False).input_ids, END]
            logits.append(model(torch.tensor([source + target])).logits[0, len(source) - 1 : -1])
        else:
            target = tokenizer(kind)(record["target"]).input_ids
            logits.append(model(torch.tensor([source]), labels=torch.tensor([target])).logits[0])
        targets += target
    return cross_entropy(torch.cat(logits), torch.tensor(targets), label_smoothing=smoothing)


def step_gradients(kind, batch_size, accumulate, packing=True, **options):
    """Of one step over seven pairs, read off plain SGD at rate 1."""
    sgd = {"lr": 1.0, "optimizer": torch.optim.SGD}
    model = module(kind, **sgd, label_smoothing=0.1, packing=packing, scorers=[])
    fitting = trainer(max_epochs=1, accumulate_grad_batches=accumulate)
    fitting.fit(model, data(kind, train=pairs(7), batch_size=batch_size, **options))
    assert fitting.global_step == 1
    assert [runner.strategy for runner in model._runners.values()] == [
        "packed" if packing else "sorted"
    ]
    moved = zip(network(kind).parameters(), model.model.parameters(), strict=True)
    gradients = torch.cat([(before - after).flatten() for before, after in moved])
    return fitting.callback_metrics["loss"].item(), gradients.detach().numpy()


def assert_plain_gradients(kind, loss, gradients):
    model = network(kind)
    expected_loss = plain_loss(kind, model, pairs(7), 0.1)
    expected_loss.backward()
    expected = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    assert loss == pytest.approx(expected_loss.item(), rel=1e-5)
    assert (torch.tensor(gradients) - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("layout", [(7, 1), (2, 4), (7, 1, False)], ids=str)
@pytest.mark.parametrize("kind", SHAPES)
def test_packed_accumulated_and_padded_steps_equal_a_plain_loop(kind, layout):
    assert_plain_gradients(kind, *step_gradients(kind, *layout))


@pytest.mark.parametrize("kind", ["t5", "gpt2"])
def test_transformers_collator_serves_as_ours_or_in_a_foreign_loader(kind):
    collator = DataCollatorForSeq2Seq(tokenizer(kind), network(kind), pad_to_multiple_of=8)
    assert_plain_gradients(kind, *step_gradients(kind, 2, 4, collator=collator))
    rows = []
    recording = data(
        kind, val=pairs(7), collator=lambda given: rows.extend(given) or collator(given)
    )
    (ours,) = trainer().validate(module(kind), recording, verbose=False)
    loader = DataLoader(rows, batch_size=3, collate_fn=collator)
    (foreign,) = trainer().validate(module(kind), loader, verbose=False)
    assert foreign["eval_loss"] == pytest.approx(ours["eval_loss"])
    collator.tokenizer.padding_side = "left"
    with pytest.raises(RelitError, match="padded on the right"):
        trainer().validate(module(kind), loader)


def evaluate(kind, count, batch_size, generation):
    model = module(kind, generation=generation, label_smoothing=0.1)
    testing = trainer()
    results = testing.test(
        model, data(kind, test=pairs(count), batch_size=batch_size), verbose=False
    )
    return untimed(results), lines("test/predictions.jsonl") if testing.is_global_zero else None


@pytest.mark.parametrize("kind", SHAPES)
def test_evaluation_equals_transformers_and_sacrebleu_at_any_batch_size(kind):
    records, stock, beams = pairs(7), network(kind), SHORT | {"num_beams": 2}
    new = [alone(stock, prompt(kind, record["source"]), beams) for record in records]
    expected = tokenizer(kind).batch_decode(new, skip_special_tokens=True)
    references = [[record["target"] for record in records]]
    assert any(expected)
    for batch_size in (1, 3, 64):
        found, written = evaluate(kind, 7, batch_size, beams)
        assert [line["prediction"] for line in written] == expected
        assert [line["source"] for line in written] == [record["source"] for record in records]
        wanted = {
            "loss": plain_loss(kind, stock, records, 0.1).item(),
            "perplexity": math.exp(plain_loss(kind, stock, records).item()),
            "bleu": sacrebleu.corpus_bleu(expected, references).score,
            "chrf": sacrebleu.corpus_chrf(expected, references).score,
            "hit_limit_percent": 100 * sum(len(ids) + (kind == "bart") >= 6 for ids in new) / 7,
        }
        assert {name: found[f"test_{name}"] for name in wanted} == pytest.approx(wanted, rel=1e-4)


def evaluations():
    return [
        evaluate("t5", 7, 2, SAMPLING),
        evaluate("gpt2", 7, 2, SHORT),
        evaluate("t5", 1, 2, SHORT),
    ]


def on_ranks(ranks):
    # On three ranks, two have no example in the second micro-batch.
    return [step_gradients(kind, 2, 2) for kind in SHAPES], evaluations()


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_change_neither_gradients_nor_scores_nor_predictions(ranks):
    steps, evaluated = processes.run(on_ranks, ranks, ranks=ranks)[0]
    for kind, step in zip(SHAPES, steps, strict=True):
        assert_plain_gradients(kind, *step)
    for (found, written), (expected, lines_alone) in zip(evaluated, evaluations(), strict=True):
        assert found == pytest.approx(expected, rel=1e-5)
        assert written == lines_alone


class Watching(Callback):
    def __init__(self):
        self.examples, self.training = 0, []

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.examples += len(batch["index"])
        self.training.append(all(part.training for part in pl_module.model.modules()))


def test_fit_uses_every_pair_with_dropout_on_and_sampling_does_not_disturb_it():
    def fitted(**options):
        model, watching = module("t5", 0.1, lr=1e-2, generation=SAMPLING), Watching()
        callbacks = [watching, MinLRCosine(warmup_steps=1, min_lr=1e-4)]
        fitting = trainer(max_epochs=3, accumulate_grad_batches=2, callbacks=callbacks, **options)
        splits = data("t5", train=pairs(9), val=pairs(5, seed=1), batch_size=2)
        fitting.fit(model, splits)
        assert watching.examples == 27 and all(watching.training)
        assert fitting.optimizers[0].param_groups[0]["lr"] == pytest.approx(1e-4)
        return model, splits, dict(fitting.callback_metrics)

    model, splits, during = fitted()
    after = untimed(trainer().validate(model, splits, verbose=False))
    assert "eval_rougeL" in after and after == {name: pytest.approx(during[name]) for name in after}
    for a, b in zip(model.parameters(), fitted(limit_val_batches=0)[0].parameters(), strict=True):
        assert torch.equal(a, b)


def test_partial_validation_works_and_a_dev_run_writes_nothing():
    splits = data("gpt2", train=pairs(4), val=pairs(5), batch_size=2)
    trainer(fast_dev_run=True, precision="bf16-mixed").fit(module("gpt2"), splits)
    assert not Path("eval").exists()
    trainer(max_epochs=1, limit_val_batches=2).fit(module("gpt2"), splits)
    assert len(lines("eval/predictions.jsonl")) == 4


def test_a_decoder_learns_to_stop_and_its_prefix_travels_with_it():
    records = pairs(6, longest=3)
    sources, targets = ([record[side] for record in records] for side in ("source", "target"))

    def fitted():
        # The config's end token is not the tokenizer's, as happens when starting from scratch.
        stock = network("gpt2", eos_token_id=13, initializer_range=0.1)
        model = Seq2SeqModule(stock, lr=2e-2, tokenizer=tokenizer("gpt2"))
        splits = data("gpt2", train=records * 60, test=records, batch_size=6)
        return model, relit.fit(trainer(max_epochs=1, default_root_dir="run"), model, splits)

    model, results = fitted()
    assert (results["test_exact_match"], results["test_hit_limit_percent"]) == (100, 0)
    restored = Seq2SeqModule.load_from_checkpoint(max(Path("run/checkpoints").glob("*.ckpt")))
    for each in (model, restored, Seq2SeqModule("run/model"), fitted()[0]):
        assert each.generate(sources, batch_size=4) == targets
    trainer().predict(Seq2SeqModule("run/model"), Seq2SeqDataModule(predict=records))
    assert [line["prediction"] for line in lines("predict/predictions.jsonl")] == targets


def test_generate_beats_the_modules_settings_and_reports_cuts(caplog):
    model = module("bart", generation=SAMPLING | {"suppress_tokens": [0, 1, 2, 3]})
    model.model.generation_config.forced_eos_token_id = None
    texts = ["red green", " ", "red green", "blue " * 600]
    written = model.generate(texts, max_length=5)
    assert [len(text.split()) for text in written] == [4, 0, 4, 4] and written[0] != written[2]
    assert "3 of 4 outputs were stopped" in caplog.text and "1 of 4 texts were cut" in caplog.text
    assert model.generate(texts, max_length=5, batch_size=1) == written
    assert model.generate(texts, max_length=5, seed=1) != written
    assert model.generate([]) == []
    with pytest.raises(RelitError, match="list of texts"):
        model.generate("red green")


def test_outputs_may_pass_twenty_tokens_and_shares_are_reported():
    model = module("t5", generation={"suppress_tokens": [0, 1, 2, 3]})
    records = [{"source": "red " * words, "target": "blue " * 10 * words} for words in (1, 2, 3, 4)]
    splits = data("t5", test=records, max_source_length=5, max_target_length=25)
    (found,) = trainer().test(model, splits, verbose=False)
    shares = ["sources_truncated", "targets_truncated", "hit_limit"]
    assert [found[f"test_{name}_percent"] for name in shares] == [25, 50, 100]
    assert {len(line["prediction"].split()) for line in lines("test/predictions.jsonl")} == {25}


def test_evaluation_keeps_a_few_hundred_bytes_per_pair_whatever_the_vocabulary():
    class Weighing(Callback):
        def on_test_epoch_end(self, trainer, pl_module):
            self.kept = len(pickle.dumps(pl_module._pass))

    weighing = Weighing()
    model = module("gpt2", scorers=[], pretrained=network("gpt2", vocab_size=2000))
    trainer(callbacks=weighing).test(model, data("gpt2", test=pairs(64)), verbose=False)
    assert 64 * 20 < weighing.kept < 64 * 400  # One token's logits are 8,000 bytes.


def test_loss_only_never_generates():
    model = module("t5", prediction_loss_only=True)
    model.model.generate = None
    (found,) = trainer().test(model, data("t5", test=pairs(3)), verbose=False)
    assert "test_loss" in found and "test_bleu" not in found and not Path("test").exists()


def test_users_metrics_join_or_replace_the_scorers():
    metrics = {"wer": WordErrorRate(), "ter": TranslationEditRate(), "bleu": BLEU("char")}
    model = module("llama", scorers=["bleu"], metrics=metrics)
    (found,) = trainer().test(model, data("llama", test=pairs(5)), verbose=False)
    predictions = [line["prediction"] for line in lines("test/predictions.jsonl")]
    for name, metric in metrics.items():
        expected = metric(predictions, [record["target"] for record in pairs(5)]).item()
        assert found[f"test_{name}"] == pytest.approx(expected) and expected > 0
    assert "test_chrf" not in found


@pytest.mark.slow
def test_samples_reach_the_file_tensorboard_and_wandb_as_plain_text(tmp_path, monkeypatch):
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    loggers = [TensorBoardLogger("board"), WandbLogger(offline=True)]
    records = [{"source": "red | <b>*x*\n[a](b)", "target": "blue"}, *pairs(4)]
    trainer(logger=loggers).test(module("t5", samples=2), data("t5", test=records), verbose=False)
    loggers[1].experiment.finish()
    table = Path("test/samples.md").read_text()
    assert len(table.splitlines()) == 4
    assert "| red &#124; &lt;b&gt;&#42;x&#42;<br>&#91;a&#93;(b) |" in table
    (event,) = EventAccumulator(loggers[0].log_dir).Reload().Tensors("test_samples/text_summary")
    assert event.tensor_proto.string_val[0].decode() == table
    (sent,) = tmp_path.glob("wandb/offline-*/files/media/table/test_samples*")
    assert [row[0] for row in json.loads(sent.read_text())["data"]] == [
        r["source"] for r in records[:2]
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"generation": {"beams": 4}}, "did you mean num_beams"),
        ({"scorers": ["blue"]}, "scorers must be a list from bleu"),
        ({"pretrained": {"model_type": "bert"}}, "is an encoder"),
        (
            {"pretrained": {"model_type": "t5", "num_layers": 1, "d_model": 8}},
            "decoder_start_token_id",
        ),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(RelitError, match=message):
        module("t5", **options)
