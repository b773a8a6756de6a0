"""QAModule: exact evaluation, prediction files, logging, and loading it again."""

import json
import shutil

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torchmetrics import Metric
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

import relit
from relit import RelitError
from relit.datamodules import QADataModule
from relit.lit_modules import QAModule
from relit.spans import Answer
from tests.support import processes, tiny_qa
from tests.support.resuming import TIMINGS, metric_rows
from tests.support.toy_module import quiet_trainer


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    return tiny_qa.save_model(folder, initializer_range=0.5, **tiny_qa.NO_DROPOUT)


def data(**options):
    return QADataModule(**tiny_qa.WINDOWS | options)


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def evaluate(pretrained, root, records, batch_size):
    trainer = quiet_trainer(default_root_dir=root, **processes.layout())
    source = data(test=records, predict=records, batch_size=batch_size)
    scores = trainer.test(QAModule(pretrained), source, verbose=False)[0]
    trainer.predict(QAModule(pretrained), source)
    trainer.strategy.barrier()
    answers = [list(read(root / name / "predictions.json").items()) for name in ("test", "predict")]
    assert answers[0] == answers[1]
    return {name: value for name, value in scores.items() if not name.endswith(TIMINGS)}, answers[0]


def evaluate_sets(pretrained, root, sets):
    return [evaluate(pretrained, root / str(len(records)), records, 2) for records in sets]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_scores_and_predictions_do_not_depend_on_ranks(ranks, pretrained, tmp_path):
    sets = [tiny_qa.questions(7, longest=40), tiny_qa.questions(1)]
    expected = evaluate_sets(pretrained, tmp_path / "one", sets)
    assert expected[0][0]["test_f1"] > 0
    for rank in processes.run(evaluate_sets, pretrained, tmp_path / "many", sets, ranks=ranks):
        for (scores, answers), (one_scores, one_answers) in zip(rank, expected, strict=True):
            assert scores == pytest.approx(one_scores, rel=1e-6) and answers == one_answers


def test_the_loss_is_the_mean_over_windows_at_any_batch_size(pretrained, tmp_path):
    records = tiny_qa.questions(7, longest=40)
    model = AutoModelForQuestionAnswering.from_pretrained(pretrained)
    names = ("input_ids", "token_type_ids", "start_positions", "end_positions")
    windows = data(test=records, tokenizer=pretrained).test_dataloader().dataset
    losses = [model(**{n: torch.tensor([w[n]]) for n in names}).loss.item() for w in windows]
    results = [evaluate(pretrained, tmp_path, records, size) for size in (1, 3, 64)]
    for scores, answers in results:
        assert scores["test_loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-5)
        assert answers == results[0][1] and [key for key, _ in answers] == [
            r["id"] for r in records
        ]


def test_speed_counts_windows_and_steps(pretrained, tmp_path):
    source = data(val=tiny_qa.questions(7, longest=40), batch_size=4)
    trainer = quiet_trainer(default_root_dir=tmp_path)
    scores = trainer.validate(QAModule(pretrained), source, verbose=False)[0]
    windows = len(source.val_dataloader().dataset)
    assert windows > 7
    assert scores["eval_samples_per_second"] * scores["eval_runtime"] == pytest.approx(windows)
    assert scores["eval_steps_per_second"] * scores["eval_runtime"] == pytest.approx(
        -(-windows // 4)
    )


@pytest.mark.parametrize(
    ("options", "answered"),
    [({"num_sanity_val_steps": 1}, 6), ({"limit_val_batches": 2}, 4), ({"fast_dev_run": True}, 0)],
)
def test_partial_validation_scores_what_it_sees(options, answered, pretrained, tmp_path):
    trainer = quiet_trainer(default_root_dir=tmp_path, max_epochs=1, **options)
    source = data(train=tiny_qa.questions(2), val=tiny_qa.questions(6, seed=1), batch_size=2)
    module = QAModule(pretrained)
    trainer.fit(module, source)
    during = {name: trainer.callback_metrics[name].item() for name in ("eval_loss", "eval_f1")}
    after = trainer.validate(module, source, verbose=False)[0]
    assert during == {name: after[name] for name in during}
    path = tmp_path / "eval/predictions.json"
    assert (len(read(path)) if path.exists() else 0) == answered


def test_unanswerable_questions(pretrained, tmp_path):
    records = tiny_qa.questions(4)
    records[0]["answers"] = {"text": [], "answer_start": []}
    trainer = quiet_trainer(default_root_dir=tmp_path)
    with pytest.raises(RelitError, match=r"test, item 1: it has no answer.*model\.unanswerable"):
        trainer.test(QAModule(pretrained), data(test=records))
    always_null = QAModule(pretrained, unanswerable=True, null_threshold=-1e9)
    scores = trainer.test(always_null, data(test=records), verbose=False)[0]
    assert (scores["test_f1"], scores["test_no_answer_f1"]) == (25, 100)
    assert list(read(tmp_path / "test/null_odds.json")) == [record["id"] for record in records]


class Longest(Metric):
    def __init__(self):
        super().__init__()
        self.add_state("longest", torch.tensor(0), dist_reduce_fx="max")

    def update(self, predictions, references):
        self.longest = torch.tensor(max(map(len, predictions)))

    def compute(self):
        return self.longest


def test_own_postprocessing_metrics_and_language(pretrained, tmp_path):
    answers = {"text": ["서울"], "answer_start": [0]}
    record = {"id": "가", "question": "red?", "context": "서울에서", "answers": answers}
    module = QAModule(
        pretrained,
        language="ko",
        postprocess=lambda context, windows: Answer(context, [], None),
        metrics={"longest": Longest()},
    )
    scores = quiet_trainer(default_root_dir=tmp_path).test(module, data(test=[record]))[0]
    assert scores["test_f1"] == pytest.approx(66.7, abs=0.05) and scores["test_longest"] == 4
    assert '"가": "서울에서"' in (tmp_path / "test/predictions.json").read_text(encoding="utf-8")


def test_prediction_needs_no_labels(pretrained, tmp_path):
    records = [{k: v for k, v in r.items() if k != "answers"} for r in tiny_qa.questions(3)]
    quiet_trainer(default_root_dir=tmp_path).predict(QAModule(pretrained), data(predict=records))
    answers, n_best = (read(tmp_path / f"predict/{n}predictions.json") for n in ("", "nbest_"))
    for record in records:
        candidates = n_best[record["id"]]
        assert answers[record["id"]] == candidates[0]["text"] in record["context"]
        assert list(candidates[0]) == ["text", "start_logit", "end_logit", "probability"]
        assert sum(one["probability"] for one in candidates) == pytest.approx(1)


def logged(pretrained, root, batch_size, interval):
    trainer = quiet_trainer(
        default_root_dir=root,
        max_epochs=1,
        logger=True,
        log_every_n_steps=interval,
        **processes.layout(),
    )
    source = data(train=tiny_qa.questions(17), batch_size=batch_size)
    results = relit.fit(trainer, QAModule(pretrained, lr=1e-3), source)
    return [
        {name: float(value) for name, value in row.items()} for row in metric_rows(root)
    ], results


@pytest.mark.slow
def test_logged_losses_cover_every_rank_and_every_step(pretrained, tmp_path):
    each, _ = logged(pretrained, tmp_path / "one", 4, 1)
    rows, results = processes.run(logged, pretrained, tmp_path / "two", 2, 3, ranks=2)[0]
    losses = [row["loss"] for row in each]
    assert [(row["step"], row["epoch"], row["lr"]) for row in rows] == [
        (3, 0.6, 1e-3),
        (5, 1, 1e-3),
    ]
    assert [row["loss"] for row in rows] == pytest.approx([losses[2], losses[4]], rel=1e-4)
    expected = [sum(losses[:3]) / 3, (4 * losses[3] + losses[4]) / 5]
    assert [row["loss_aggr"] for row in rows] == pytest.approx(expected, rel=1e-4)
    assert results["train_loss"] == pytest.approx(
        (12 * expected[0] + 5 * expected[1]) / 17, rel=1e-4
    )
    assert (results["train_samples"], results["train_steps"]) == (17, 5)


def test_a_checkpoint_loads_without_the_base_weights(pretrained, tmp_path):
    base = shutil.copytree(pretrained, tmp_path / "base")
    module = QAModule(base, lr=1e-2, n_best=3, metrics={"longest": Longest()})
    saver = ModelCheckpoint(tmp_path)
    trainer = quiet_trainer(saver, max_epochs=1, enable_checkpointing=True)
    trainer.fit(module, data(train=tiny_qa.questions(4)))
    shutil.rmtree(base)
    loaded = QAModule.load_from_checkpoint(saver.best_model_path)
    torch.testing.assert_close(loaded.state_dict(), module.state_dict(), rtol=0, atol=0)
    assert loaded.hparams.n_best == 3
    assert loaded.tokenizer.get_vocab() == module.tokenizer.get_vocab()


def test_the_export_gives_the_same_answers_in_plain_transformers(pretrained, tmp_path):
    records = tiny_qa.questions(8, seed=1)
    source = data(train=tiny_qa.questions(8), test=records)
    relit.fit(
        quiet_trainer(default_root_dir=tmp_path, max_epochs=2), QAModule(pretrained, 0.1), source
    )
    model = AutoModelForQuestionAnswering.from_pretrained(tmp_path / "model")
    tokenizer, expected = AutoTokenizer.from_pretrained(tmp_path / "model"), {}
    for record in records:
        inputs = tokenizer(record["question"], record["context"], return_tensors="pt")
        output = model(**inputs)
        tokens = [at for at, part in enumerate(inputs.sequence_ids()) if part == 1]
        spans = [(first, last) for first in tokens for last in tokens if first <= last]
        first, last = max(
            spans, key=lambda s: output.start_logits[0, s[0]] + output.end_logits[0, s[1]]
        )
        characters = slice(inputs.token_to_chars(first).start, inputs.token_to_chars(last).end)
        expected[record["id"]] = record["context"][characters]
    assert read(tmp_path / "test/predictions.json") == expected


def test_pretrained_may_be_a_config_and_the_data_may_bring_the_tokenizer(pretrained, tmp_path):
    config = read(tmp_path.parent / pretrained / "config.json")
    source = data(train=tiny_qa.questions(2), tokenizer=pretrained)
    relit.fit(quiet_trainer(default_root_dir=tmp_path, max_epochs=1), QAModule(config), source)
    assert QAModule(tmp_path / "model").tokenizer.get_vocab() == tiny_qa.tokenizer().get_vocab()


def test_a_finished_run_is_not_mistaken_for_one_on_other_records(pretrained, tmp_path):
    def fit(seed):
        module, trainer = (
            QAModule(pretrained),
            quiet_trainer(default_root_dir=tmp_path, max_epochs=1),
        )
        return relit.fit(
            trainer, module, data(train=tiny_qa.questions(2, seed))
        ), module.state_dict()

    torch.testing.assert_close(fit(seed=0), fit(seed=0), rtol=0, atol=0)
    with pytest.raises(RelitError, match=r"data.train was '2 items"):
        fit(seed=1)


def test_a_window_longer_than_the_model_reads_is_refused(pretrained):
    with pytest.raises(RelitError, match="max_length is 384, but the model reads only 64"):
        quiet_trainer().test(QAModule(pretrained), QADataModule(test=tiny_qa.questions(1)))


def test_loaded_weights_are_aligned_like_those_of_a_resumed_run(tmp_path):
    module = QAModule(tiny_qa.save_model(tmp_path))
    assert {weight.data_ptr() % 64 for weight in module.parameters()} == {0}
