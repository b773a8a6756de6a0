"""QAModule's answers: thresholds, references without a span, memory, and an export's options."""

import json
import tracemalloc

import pytest
from lightning import Callback

import relit
from relit.datamodules import QADataModule, Seq2SeqDataModule
from relit.lit_modules import QAModule, Seq2SeqModule
from tests.support import tiny_qa, tiny_seq2seq
from tests.support.toy_module import quiet_trainer


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    return tiny_qa.save_model(folder, initializer_range=0.5, max_position_embeddings=384)


def scores_of(module, records, root, **options):
    data = QADataModule(test=records, **tiny_qa.WINDOWS | options)
    return quiet_trainer(default_root_dir=root).test(module, data, verbose=False)[0]


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def test_running_at_the_best_threshold_gives_the_best_score(pretrained, tmp_path):
    records = tiny_qa.questions(40, longest=30)
    scores_of(QAModule(pretrained, unanswerable=True, null_threshold=1e9), records, tmp_path)
    said, odds = (read(tmp_path / f"test/{name}.json") for name in ("predictions", "null_odds"))
    # The model is right where it is surest, and at one more question that is not worth reaching.
    for rank, record in enumerate(sorted(records, key=lambda record: odds[record["id"]])):
        record["answers"] = [said[record["id"]]] if rank < 10 or rank == 20 else []

    def at(threshold):
        module = QAModule(pretrained, unanswerable=True, null_threshold=threshold)
        return scores_of(module, records, tmp_path)

    best = at(1e9)
    for name in ("f1", "exact_match"):
        assert best[f"test_best_{name}"] == 100 * 39 / 40
        assert best[f"test_best_{name}_threshold"] == sorted(odds.values())[9]
    assert at(best["test_best_f1_threshold"])["test_f1"] == best["test_best_f1"]

    # Under a low threshold the official search misses the best one, and relit's own does not.
    low = at(min(odds.values()) - 1)
    assert low["test_best_f1"] < low["test_tuned_f1"] == best["test_best_f1"]
    assert at(float(f"{low['test_tuned_null_threshold']:.5g}"))["test_f1"] == low["test_tuned_f1"]


def test_a_question_without_a_span_has_scores_but_no_loss(pretrained, tmp_path):
    records = tiny_qa.questions(3)
    unplaced = {"id": "x", "question": "red?", "context": "red", "answers": ["the red sea"]}
    without = scores_of(QAModule(pretrained), records, tmp_path)
    scores = scores_of(QAModule(pretrained), [*records, unplaced], tmp_path)
    assert scores["test_loss"] == pytest.approx(without["test_loss"])
    assert scores["test_f1"] == pytest.approx((3 * without["test_f1"] + 200 / 3) / 4)


def test_candidates_are_those_of_all_of_a_questions_windows(pretrained, tmp_path):
    records = tiny_qa.questions(5, longest=60)
    module, lists = QAModule(pretrained, n_best=7), []
    for size in (1, 64):
        scores_of(module, records, tmp_path, batch_size=size)
        lists.append(read(tmp_path / "test/nbest_predictions.json"))
    for record in records:
        one, other = (each[record["id"]] for each in lists)
        assert [c["text"] for c in one] == [c["text"] for c in other]
        assert one[0]["text"] == module.answer(record["question"], record["context"])
        assert sum(candidate["probability"] for candidate in one) == pytest.approx(1)


@pytest.mark.slow
def test_prediction_keeps_under_5_kb_a_question(pretrained, tmp_path):
    held = []

    class Weigh(Callback):
        def on_predict_start(self, *_):
            tracemalloc.start()

        def on_predict_end(self, *_):
            held.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()

    def peak(count):
        records = [r | {"context": "red stone " * 300} for r in tiny_qa.questions(count)]
        trainer = quiet_trainer(Weigh(), default_root_dir=tmp_path)
        data = QADataModule(predict=records, batch_size=32)
        trainer.predict(module, data, return_predictions=False)
        return held[-1]

    module = QAModule(pretrained)
    peak(16)
    each = (peak(176) - peak(48)) / 128
    print(f"{each:.0f} bytes a question")
    assert each < 5000


def test_an_export_keeps_the_tasks_options(pretrained, tmp_path):
    options = {"language": "ko", "unanswerable": True, "null_threshold": -1e9}
    data = QADataModule(tiny_qa.questions(2), **tiny_qa.WINDOWS)
    trainer = quiet_trainer(default_root_dir=tmp_path, max_steps=1)
    relit.fit(trainer, QAModule(pretrained, **options), data)
    exported = QAModule(tmp_path / "model")
    assert options.items() <= exported.hparams.items()
    assert exported.answer("red?", "red stone") == ""
    record = {"id": "1", "question": "red?", "context": "서울에서", "answers": ["서울"]}
    answering = QAModule(tmp_path / "model", unanswerable=False)
    assert scores_of(answering, [record], tmp_path)["test_f1"] == pytest.approx(200 / 3)
    assert QAModule(tmp_path / "model", language="en").language == "en"


def test_an_export_keeps_its_generation_settings(tmp_path):
    tokenizer, settings = tiny_seq2seq.tokenizer("t5"), {"num_beams": 2, "max_new_tokens": 3}
    module = Seq2SeqModule(tiny_seq2seq.network("t5"), tokenizer=tokenizer, generation=settings)
    trainer = quiet_trainer(default_root_dir=tmp_path, max_steps=1)
    relit.fit(trainer, module, Seq2SeqDataModule(tiny_seq2seq.pairs(2)))
    assert Seq2SeqModule(tmp_path / "model").generation == settings
    assert Seq2SeqModule(tmp_path / "model", generation={}).generation == {}


@pytest.mark.parametrize("streaming", [False, True])
def test_a_script_that_the_rules_do_not_fit_gets_a_warning(pretrained, tmp_path, streaming, caplog):
    records = [{"id": "1", "question": "red?", "context": "東京です", "answers": ["東京です"]}]
    scores_of(QAModule(pretrained, language="ja"), records, tmp_path, streaming=streaming)
    assert "language" not in caplog.text
    scores_of(QAModule(pretrained), records, tmp_path, streaming=streaming)
    assert caplog.text.count("set model.language to ja") == 1
