"""The text classifier, against transformers on one text at a time."""

import json

import pytest
import torch
from transformers import (
    AutoModel,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    pipeline,
)

import relit
from relit import RelitError
from relit.datamodules import TextClassifierDataModule
from relit.lit_modules import TextClassifierModule
from tests.support import tiny_qa
from tests.support.tiny_classifier import network, save, texts
from tests.support.tiny_pixels import trainer
from tests.support.toy_module import BeforeStep, quiet_trainer

CLASSES = ["cold", "mild", "warm"]
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def tokenizer(kind="bert"):
    words = tiny_qa.tokenizer()
    if kind != "bert":
        words.model_input_names = ["input_ids", "attention_mask"]
    return words


def alone(model, words, record, **options):
    return model(**words(record["text"], record.get("text_pair"), return_tensors="pt"), **options)


def lines(folder, split):
    return list(map(json.loads, (folder / split / "predictions.jsonl").read_text().splitlines()))


def flat_gradient(module):
    return torch.cat([w.grad.flatten() for w in module.parameters() if w.grad is not None])


BART = {"decoder_layers": 1, "decoder_attention_heads": 2, "init_std": 0.2}
BART |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32}


@pytest.mark.parametrize(
    ("kind", "settings", "strategy"),
    [
        *((kind, {}, "packed") for kind in ("bert", "distilbert", "roberta", "gpt2", "llama")),
        ("albert", {"embedding_size": 8}, "packed"),
        ("modernbert", {"classifier_pooling": "mean", "local_attention": 8}, "packed"),
        ("bart", BART, "sorted"),
    ],
)
def test_the_gradient_is_that_of_one_text_at_a_time(kind, settings, strategy):
    records, words = texts(11), tokenizer(kind)
    if kind == "bart":  # Its head wants as many end tokens in each row.
        records = [{"text": one["text"], "label": one["label"]} for one in records]
    module = TextClassifierModule(network(kind, num_labels=3, **settings), lr=0, tokenizer=words)
    recorder = BeforeStep(lambda trainer, module: flat_gradient(module))
    data = TextClassifierDataModule(records, batch_size=4)
    quiet_trainer(recorder, max_epochs=1, accumulate_grad_batches=3).fit(module, data)
    assert [runner.strategy for runner in module._runners.values()] == [strategy]
    model = network(kind, num_labels=3, **settings)
    for record in records:
        target = torch.tensor([CLASSES.index(record["label"])])
        (alone(model, words, record, labels=target).loss / len(records)).backward()
    assert flat_gradient(model).abs().max() > 1e-2
    torch.testing.assert_close(recorder.seen, [flat_gradient(model)], rtol=0, atol=1e-5)


@pytest.mark.parametrize("streaming", [False, True])
def test_it_learns_and_its_export_and_checkpoint_classify_alike(tmp_path, streaming):
    base = save(tmp_path / "bert", network(auto=AutoModel))
    held_out = [{"id": n or "first", **one} for n, one in enumerate(texts(9, seed=1))]
    options = {"streaming": True, "classes": CLASSES} if streaming else {}
    data = TextClassifierDataModule(texts(60), test=held_out, max_length=24, **options)
    module, run = TextClassifierModule(base, lr=1e-2), tmp_path / "run"
    assert relit.fit(trainer(run, max_epochs=12), module, data)["test_accuracy"] == 100
    exported = AutoModelForSequenceClassification.from_pretrained(run / "model")
    assert list(exported.config.id2label.values()) == CLASSES
    words = AutoTokenizer.from_pretrained(run / "model")
    for record, line in zip(held_out, lines(run, "test"), strict=True):
        chances = alone(exported, words, record).logits[0].softmax(0).tolist()
        assert (line["id"], line["prediction"]) == (record["id"], record["label"])
        assert line["probabilities"] == pytest.approx(
            dict(zip(CLASSES, chances, strict=True)), abs=1e-5
        )
        assert line["probability"] == max(line["probabilities"].values())
    asked = [(r["text"], r["text_pair"]) if "text_pair" in r else r["text"] for r in held_out]
    reloaded = TextClassifierModule.load_from_checkpoint(max(run.glob("checkpoints/resume-*")))
    for one in (module, reloaded, TextClassifierModule(run / "model")):
        assert one.classify(asked, batch_size=4) == [record["label"] for record in held_out]


def test_scores_are_fitted_by_their_squared_error(tmp_path):
    records, words = texts(7, labels=(0.5, 2.0, 4.25)), tokenizer()
    module = TextClassifierModule(network(), lr=0, tokenizer=words)
    data = TextClassifierDataModule(records, val=records, batch_size=3)
    results = relit.fit(trainer(tmp_path, max_epochs=1), module, data)
    scores = [alone(module.model, words, record).logits.item() for record in records]
    errors = [(score - one["label"]) ** 2 for score, one in zip(scores, records, strict=True)]
    assert results["eval_loss"] == pytest.approx(sum(errors) / 7) and "eval_spearman" in results
    assert [line["prediction"] for line in lines(tmp_path, "eval")] == pytest.approx(
        scores, abs=1e-5
    )


@pytest.mark.parametrize("labels", [(0, 1), ("no", "yes"), ("NO", "YES")])
def test_a_published_head_is_kept_for_labels_that_mean_its_classes(tmp_path, labels):
    published = network(id2label={0: "NO", 1: "YES"})
    folder, records = save(tmp_path / "published", published), texts(8, labels=labels)
    said = [alone(published, tokenizer(), record).logits.argmax().item() for record in records]
    right = 100 * sum(one == number % 2 for number, one in enumerate(said)) / 8
    data = TextClassifierDataModule(records, val=records)
    (before,) = trainer(tmp_path).validate(TextClassifierModule(folder), data)
    module = TextClassifierModule(folder, lr=0)
    after = relit.fit(trainer(tmp_path / "run", max_epochs=1), module, data)
    (again,) = trainer(tmp_path).validate(TextClassifierModule(tmp_path / "run/model"), data)
    assert before["eval_accuracy"] == after["eval_accuracy"] == again["eval_accuracy"] == right
    assert torch.equal(module.model.classifier.weight, published.classifier.weight)


def test_a_published_head_is_never_scored_under_other_classes(tmp_path, caplog):
    folder = save(tmp_path / "published", network(id2label={0: "NO", 1: "YES"}))
    data = TextClassifierDataModule(texts(6, labels=(0, 1, 2)), val=texts(6, labels=(0, 1, 2)))
    with pytest.raises(RelitError, match=r"item 3: the label '2' is none of the classes \(NO, YES"):
        trainer(tmp_path).validate(TextClassifierModule(folder), data)
    module = TextClassifierModule(folder)
    trainer(tmp_path, max_steps=1).fit(module, data)
    assert "its output layer starts anew" in caplog.text and module.classify(["red"])[0] in range(3)


def test_cut_and_blank_texts_are_counted_and_every_record_is_predicted(tmp_path, caplog):
    module = TextClassifierModule(save(tmp_path / "m", network(id2label={0: "a", 1: "b"})))
    records = [
        {"text": "red " * 7},
        {"text": "red " * 6},
        {"text": None},
        {"text": "blue", "id": 7},
    ]
    data = TextClassifierDataModule(predict=records, max_length=8)
    trainer(tmp_path).predict(module, data)
    assert "texts cut to max_length 8: 1" in caplog.text and "texts are blank: 1" in caplog.text
    cut, whole, _, named = lines(tmp_path, "predict")
    assert cut["probabilities"] == pytest.approx(whole["probabilities"]) and "id" not in cut
    assert named["id"] == 7
    assert data.show_batch(split="predict")[3] == {"text": "[CLS] blue [SEP]"}
    (line,) = module.classify(["red " * 9], details=True)
    assert line["probabilities"] == pytest.approx(whole["probabilities"])
    assert "1 of 1 texts were cut to 8 tokens" in caplog.text
    with pytest.raises(RelitError, match="takes a list"):
        module.classify("red")


def test_transformers_collator_changes_nothing(tmp_path):
    module = TextClassifierModule(network(num_labels=3), tokenizer=tokenizer())
    losses = [
        trainer(tmp_path).test(
            module, TextClassifierDataModule(texts(7), test=texts(7), collator=c)
        )
        for c in (None, DataCollatorWithPadding(tokenizer(), pad_to_multiple_of=8))
    ]
    assert losses[0][0]["test_loss"] == losses[1][0]["test_loss"]


@pytest.mark.slow
def test_a_published_models_predictions_are_transformers_own(tmp_path):
    reviews = [
        "A warm, funny and quietly moving film.",
        "Dull.",
        "It is not bad, but it is far too long, and the ending makes no sense at all.",
        "I would watch it again tomorrow",
        "The sets are the best thing in it, which says little for the cast.",
        "Ça ne vaut rien 😀",
    ]
    module = TextClassifierModule(SST2)
    trainer(tmp_path).predict(module, TextClassifierDataModule(predict=reviews, batch_size=4))
    expected = pipeline("text-classification", SST2, top_k=None, device="cpu")(reviews)
    for line, ranked in zip(lines(tmp_path, "predict"), expected, strict=True):
        chances = {one["label"]: one["score"] for one in ranked}
        assert line["probabilities"] == pytest.approx(chances, abs=1e-5)
    assert module.classify(reviews) == [ranked[0]["label"] for ranked in expected]
    assert {ranked[0]["label"] for ranked in expected} == {"NEGATIVE", "POSITIVE"}
