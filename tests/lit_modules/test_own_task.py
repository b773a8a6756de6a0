"""examples/ner.py, a task written on public names only, is held to the four promises."""

import ast
import json
import runpy
import sys
from dataclasses import dataclass

import pytest
import torch
from lightning import seed_everything
from torch.nn.functional import cross_entropy
from transformers import (
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
    pipeline,
)

import relit
from examples.ner import TaggedWords, Tagger
from relit import RelitError
from relit.datamodules import DataInfo, TaskDataModule
from relit.lit_modules import BaseModule, Evaluated, Summary, Term
from tests.conftest import ROOT
from tests.support import processes, tiny_qa
from tests.support.resuming import SignalAt, run_state
from tests.support.tiny_classifier import TAGS, network, save, sentences, texts
from tests.support.tiny_pixels import trainer
from tests.support.toy_module import BeforeStep, quiet_trainer

EXAMPLE = ROOT / "examples/ner.py"


def tagger_folder(folder, dropout=False):
    auto = AutoModelForTokenClassification
    return save(folder, network(auto=auto, dropout=dropout, id2label=dict(enumerate(TAGS))))


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tagger_folder(tmp_path_factory.mktemp("bert"))


def alone(folder, records):
    """With transformers' own model and loss: the mean loss, its gradient, and each word's tag."""
    model, words = AutoModelForTokenClassification.from_pretrained(folder), tiny_qa.tokenizer()
    total, mean, said = sum(len(record["words"]) for record in records), 0, []
    for record in records:
        tokens = words(record["words"], is_split_into_words=True, return_tensors="pt")
        firsts = [tokens.word_to_tokens(word).start for word in range(len(record["words"]))]
        labels = torch.full_like(tokens["input_ids"], -100)
        labels[0, firsts] = torch.tensor(list(map(TAGS.index, record["tags"])))
        result = model(**tokens, labels=labels)
        mean += result.loss * len(firsts) / total
        said.append([TAGS[best] for best in result.logits[0, firsts].argmax(-1)])
    mean.backward()
    return mean.item(), torch.cat([weight.grad.flatten() for weight in model.parameters()]), said


def predictions(folder):
    return [json.loads(line)["prediction"] for line in (folder / "predictions.jsonl").open()]


def one_step_and_a_test(bert, root, streaming):
    recorder = BeforeStep(
        lambda _, module: torch.cat([w.grad.flatten() for w in module.parameters()])
    )
    layout, module, shapes = processes.layout(), Tagger(bert, lr=0), []
    accumulate = 4 // layout["devices"]
    data = TaggedWords(sentences(11), test=sentences(7, 1), batch_size=3, streaming=streaming)
    options = {"default_root_dir": root, "accumulate_grad_batches": accumulate, **layout}
    runner = quiet_trainer(recorder, max_epochs=1, **options)
    runner.fit(module, data)
    embeddings = module.model.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, ids, output: shapes.append(ids[0].shape))
    return recorder.seen, runner.test(module, data, verbose=False)[0], shapes


@pytest.mark.parametrize(
    ("ranks", "streaming"),
    [(1, False), (1, True), pytest.param(2, False, marks=[pytest.mark.slow, pytest.mark.promise])],
)
def test_gradients_and_scores_are_exact_and_no_padding_is_run(bert, tmp_path, ranks, streaming):
    arguments = (one_step_and_a_test, bert, tmp_path, streaming)
    outcomes = processes.run(*arguments, ranks=2) if ranks > 1 else [arguments[0](*arguments[1:])]
    held_out = sentences(7, 1)
    loss, _, said = alone(bert, held_out)
    right = [
        a == b
        for one, tags in zip(held_out, said, strict=True)
        for a, b in zip(one["tags"], tags, strict=True)
    ]
    for gradients, scores, _ in outcomes:
        torch.testing.assert_close(gradients, [alone(bert, sentences(11))[1]], rtol=0, atol=1e-5)
        assert scores["test_loss"] == pytest.approx(loss)
        assert scores["test_accuracy"] == pytest.approx(100 * sum(right) / len(right))
    assert predictions(tmp_path / "test") == said
    ids = tiny_qa.tokenizer()([one["words"] for one in held_out], is_split_into_words=True)
    lengths = list(map(len, ids["input_ids"]))
    # The second rank is left with no example for its last batch, and runs the first as a filler.
    embedded = sum(shape.numel() for _, _, shapes in outcomes for shape in shapes)
    assert embedded == sum(lengths) + (ranks - 1) * lengths[0]


@pytest.mark.parametrize("streaming", [False, True])
def test_an_interrupted_run_ends_alike_and_its_export_loads(tmp_path, streaming):
    folder, tags = tagger_folder(tmp_path / "bert", dropout=True), [*TAGS, "B-NEW"]

    def fit(name, *callbacks):
        seed_everything(0, verbose=False)
        data = TaggedWords(sentences(20), val_fraction=0.2, batch_size=3, streaming=streaming)
        runner = trainer(tmp_path / name, max_epochs=2, callbacks=list(callbacks), logger=True)
        relit.fit(runner, Tagger(folder, tags, lr=1e-2), data)

    fit("unbroken")
    with pytest.raises(SystemExit):
        fit("broken", SignalAt(step=4))
    fit("broken")
    assert run_state(tmp_path / "broken") == run_state(tmp_path / "unbroken")
    export = tmp_path / "broken/model"
    model, found = AutoModelForTokenClassification.from_pretrained(export, output_loading_info=True)
    assert not any(found.values()) and list(model.config.id2label.values()) == tags
    assert AutoTokenizer.from_pretrained(export).get_vocab() == tiny_qa.tokenizer().get_vocab()


def test_bad_records_are_named_and_cut_words_are_counted(bert, tmp_path, caplog):
    def test(records, **options):
        path = tiny_qa.write_jsonl(tmp_path / "test.jsonl", records)
        trainer(tmp_path).test(Tagger(bert), TaggedWords(test=path, **options))

    good = {"words": ["red", "fog", "salt"], "tags": ["O"] * 3}
    with pytest.raises(RelitError, match=r"test.jsonl, line 2: each word needs one of"):
        test([good, good | {"tags": ["O"]}])
    with pytest.raises(RelitError, match=r"test.jsonl, line 1: the field 'tags' is missing"):
        test([{"words": ["red"]}])
    test(
        [{"tokens": good["words"], "tags": good["tags"]}], columns={"words": "tokens"}, max_length=4
    )
    assert "words were cut or have no token: 1" in caplog.text


class Uncounted(TaggedWords):
    count_targets = TaskDataModule.count_targets


class Miscounted(TaggedWords):
    def count_targets(self, batch):
        return {"loss": len(batch["labels"])}


class Misnamed(TaggedWords):
    def count_targets(self, batch):
        return {"tags": 1}


class Fieldless(TaggedWords):
    record_fields = ()


class Lossless(Tagger):
    loss_terms = BaseModule.loss_terms


class Unweighted(Tagger):
    def loss_terms(self, batch):
        return {"tags": self(batch)[1]}


class Averaging(Tagger):
    def loss_terms(self, batch):
        return {"loss": self(batch)[1].total}


class Short(Tagger):
    def evaluate_batch(self, batch, split):
        return Evaluated({"loss": Term(torch.ones(()), 1)}, ["one"])


@pytest.mark.parametrize(
    ("module", "data", "message"),
    [
        (Tagger, Uncounted, "Uncounted must define count_targets"),
        (Tagger, Fieldless, "Fieldless must name its record_fields"),
        (Lossless, TaggedWords, "Lossless must define loss_terms"),
        (Tagger, Miscounted, r"gives 'loss' as a sum over \d+, but .* count_targets counts 4"),
        (Tagger, Misnamed, r"gives 'loss', but the data's count_targets names only \['tags'\]"),
        (Unweighted, Misnamed, "gives 'tags', but its term_weights name only loss"),
        (Averaging, TaggedWords, r"Averaging.loss_terms gives 'loss', which must be Term\("),
        (Short, TaggedWords, "evaluate_batch gives 1 outputs for 4 examples"),
    ],
)
def test_a_missing_hook_or_a_wrong_count_fails_before_a_step(bert, module, data, message):
    runner = quiet_trainer(max_steps=1, num_sanity_val_steps=1)
    with pytest.raises(RelitError, match=message):
        runner.fit(module(bert), data(sentences(4), val=sentences(4)))
    assert runner.global_step == 0


def test_what_the_data_decides_is_kept_in_checkpoints_and_the_export(bert, tmp_path):
    @dataclass(kw_only=True, eq=False)
    class Deciding(TaggedWords):
        def configure_task(self, records):
            self.longest = max(map(len, records("train")["words"]))

        def data_info(self):
            return DataInfo(self.active_tokenizer, {"longest": self.longest})

    relit.fit(trainer(tmp_path, max_steps=1), Tagger(bert), Deciding(sentences(4)))
    longest = max(len(one["words"]) for one in sentences(4))
    loaded = Tagger(bert)
    checkpoint = next(tmp_path.glob("checkpoints/*.ckpt"))
    trainer(tmp_path).test(loaded, TaggedWords(test=sentences(2)), ckpt_path=checkpoint)
    assert loaded.model.config.longest == Tagger(tmp_path / "model").model.config.longest == longest


class Choices(TaskDataModule):
    record_fields = ("endings", "label")

    def encode_records(self, records, split, notes):
        for one in records:
            yield {
                "rows": self.active_tokenizer(one["endings"])["input_ids"],
                "label": one["label"],
            }

    def collate_examples(self, examples, split):
        rows = [{"input_ids": ids} for one in examples for ids in one["rows"]]
        labels = torch.tensor([one["label"] for one in examples])
        return super().collate_examples(rows, split) | {"labels": labels}

    def count_targets(self, batch):
        return {"loss": len(batch["labels"])}


class Chooser(BaseModule):
    def __init__(self, pretrained):
        super().__init__()
        self.load_network(pretrained, AutoModelForSequenceClassification)

    def loss_terms(self, batch):
        logits = self.run_classifier(batch).view(len(batch["labels"]), -1)
        return {"loss": Term(cross_entropy(logits, batch["labels"], reduction="sum"), len(logits))}

    def evaluate_batch(self, batch, split):
        firsts = Term(batch["labels"].tolist().count(0), len(batch["labels"]))
        return Evaluated(self.loss_terms(batch) | {"firsts": firsts})

    def summarize_split(self, means, outputs, split):
        return Summary(means, {"report.txt": "one\ntwo\n"})


def test_multiple_choice_runs_on_a_pooled_head(tmp_path):
    folder, endings = save(tmp_path / "bert", network(num_labels=1)), [t["text"] for t in texts(15)]
    records = [{"endings": endings[3 * n : 3 * n + 3], "label": n % 3} for n in range(5)]
    module = Chooser(folder)
    (scores,) = trainer(tmp_path).test(module, Choices(test=records, batch_size=2))
    singly = [module.model(**module.tokenizer(one, return_tensors="pt")).logits for one in endings]
    expected = cross_entropy(torch.cat(singly).view(5, 3), torch.arange(5) % 3)
    assert scores["test_loss"] == pytest.approx(expected.item()) and scores["test_firsts"] == 0.4
    assert (tmp_path / "test/report.txt").read_text() == "one\ntwo\n"
    with pytest.raises(RelitError, match=r"not one for each token; .* use run_classifier"):
        module.run_encoder({"input_ids": torch.tensor([[2, 7, 3]])}, "logits")


def test_weights_that_the_export_would_lack_are_named(bert, caplog):
    module = Tagger(bert)
    module.head, module.teacher = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1).requires_grad_(False)
    quiet_trainer(max_steps=1).fit(module, TaggedWords(sentences(2)))
    assert "the export will lack Tagger's head, as" in caplog.text


def test_a_task_written_for_the_first_release_trains_and_exports(bert, tmp_path):
    with pytest.warns(DeprecationWarning):
        old = runpy.run_path(str(ROOT / "tests/lit_modules/underscore_task.py"))
    module, data = old["Module"](bert), old["Data"](texts(8), test=[{"text": "red blue"}])
    relit.fit(trainer(tmp_path, max_epochs=1), module, data)
    results = json.loads((tmp_path / "all_results.json").read_text())
    assert results["test_tokens"] == 4 and module.accepted and data.answered
    ids = module.tokenizer("red blue", return_tensors="pt")["input_ids"]
    exported = AutoModelForTokenClassification.from_pretrained(tmp_path / "model")
    assert results["test_loss"] == pytest.approx(2 * exported(ids, labels=ids % 2).loss.item())
    with pytest.raises(RelitError, match="max_length is too large"):
        old["Data"](texts(8), max_length=9).show_batch(module)
    with pytest.warns(FutureWarning, match="no longer calls Reading._read; define locate_source"):
        type("Reading", (old["Data"],), {"_read": None})


def test_the_example_is_short_and_uses_public_names_only():
    source = EXAMPLE.read_text()
    assert len(source.splitlines()) < 80
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("relit"):
            assert {alias.name for alias in node.names} <= set(sys.modules[node.module].__all__)
        if isinstance(node, ast.Attribute | ast.FunctionDef):
            name = getattr(node, "attr", None) or node.name
            assert name == "__init__" or not name.startswith("_")


def run_example():
    sys.argv = [str(EXAMPLE)]
    runpy.run_path(str(EXAMPLE), run_name="__main__")


@pytest.mark.slow
def test_the_example_runs_as_it_is(tmp_path):
    processes.run(run_example, cwd=tmp_path)
    assert json.loads((tmp_path / "runs/ner/all_results.json").read_text())["eval_accuracy"] == 100


@pytest.mark.slow
def test_a_published_taggers_predictions_are_transformers_own(tmp_path):
    texts = [
        "Marie Curie moved from Warsaw to Paris",
        "The European Space Agency launched Rosetta from Kourou in French Guiana",
        "Nothing here",
        "Reykjavik is farther north than Ouagadougou",
    ]
    name, records = "dslim/bert-base-NER", [{"words": text.split()} for text in texts]
    trainer(tmp_path).predict(Tagger(name), TaggedWords(predict=records, batch_size=3))
    tagged = pipeline("ner", name, ignore_labels=[], device="cpu")(texts)
    expected = [
        [one["entity"] for one in row if not one["word"].startswith("##")] for row in tagged
    ]
    assert predictions(tmp_path / "predict") == expected and expected[0][:2] == ["B-PER", "I-PER"]
