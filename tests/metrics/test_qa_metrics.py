import json
import random

import pytest
import torch

from relit import RelitError
from relit.metrics.qa import MLQA, KorQuAD, SQuADv1, SQuADv2, qa_metric

LANGUAGES = ["ar", "de", "en", "es", "hi", "ko", "mlqa-en", "vi", "zh"]
KORQUAD = "korquad/KorQuAD_v1.0_dev.json"


def score(metric, predictions, references):
    metric.update(predictions, references)
    return {name: value.item() for name, value in metric.compute().items()}


def load(root, data, predictions):
    """Predictions and references. With no predictions file, the first answer less a character."""
    references = {
        question["id"]: [answer["text"] for answer in question["answers"]]
        for article in json.loads((root / data).read_bytes())["data"]
        for paragraph in article["paragraphs"]
        for question in paragraph["qas"]
    }
    if predictions is None:
        return [answers[0][:-1] for answers in references.values()], list(references.values())
    by_id = json.loads((root / predictions).read_bytes())
    return [by_id[key] for key in references], list(references.values())


@pytest.mark.parametrize(
    ("data", "predictions", "language", "exact_match", "f1"),
    [
        (
            "squad/dev-v1.1.rebuilt.json",
            "squad/predictions/v1.1-bert-ensemble.json",
            "en",
            86.2062,
            92.1956,
        ),
        (KORQUAD, "korquad/sample-predictions.json", "ko", 100, 100),
        (KORQUAD, "korquad/sample-predictions.json", "en", 100, 100),
        (KORQUAD, None, "ko", 1.7146, 84.4252),
        (KORQUAD, None, "en", 1.5414, 22.8407),
        ("xquad/xquad.zh.json", None, "zh", 6.3866, 77.7085),
        ("xquad/xquad.zh.json", None, "en", 2.6050, 7.0424),
        ("xquad/xquad.en.json", None, "mlqa-en", 3.7815, 43.0679),
        ("xquad/xquad.ar.json", None, "ar", 4.2857, 49.4066),
        ("xquad/xquad.hi.json", None, "hi", 3.0252, 45.2544),
    ],
)
def test_official_figures(shared_data, data, predictions, language, exact_match, f1):
    scores = score(qa_metric(language, False), *load(shared_data, data, predictions))
    assert scores == pytest.approx({"exact_match": exact_match, "f1": f1}, abs=1e-4)


def test_official_squad_v2_figures(shared_data):
    files = "squad/dev-v2.0.rebuilt.json", "squad/predictions/v2.0-bert-single.json"
    official = {
        "exact_match": 78.7417,
        "f1": 81.7753,
        "has_answer_exact_match": 74.1059,
        "has_answer_f1": 80.1818,
        "no_answer_exact_match": 83.3642,
        "no_answer_f1": 83.3642,
    }
    assert score(SQuADv2(), *load(shared_data, *files)) == pytest.approx(official, abs=1e-4)


@pytest.mark.parametrize(
    ("language", "prediction", "answers", "exact_match", "f1"),
    [
        ("ko", "서울에서", ["서울"], 0, 66.667),
        ("en", "서울에서", ["서울"], 0, 0),
        ("ko", "《서울》(Seoul)", ["서울 seoul"], 100, 100),
        ("ko", "서 울", ["서울"], 0, 100),
        ("en", "The  Eiffel Tower!", ["a tower", "eiffel tower"], 100, 100),
        ("en", "new new york", ["New York City"], 0, 66.667),
        ("en", "“Paris”", ["Paris"], 0, 0),
        ("mlqa-en", "“Paris”", ["Paris"], 100, 100),
        ("de", "„Der Dom“ einer Stadt", ["Dom Stadt"], 100, 100),
        ("de", "Dieter", ["ter"], 0, 0),
        ("es", "¿Las olas?", ["unas olas"], 100, 100),
        ("vi", "những chiếc xe của tôi", ["xe tôi"], 100, 100),
        ("hi", "दिल्ली।", ["दिल्ली"], 100, 100),
        ("ar", "الكتاب", ["كتاب"], 100, 100),
        ("zh", "2008年北京。", ["北京"], 0, 66.667),
    ],
)
def test_language_rules(language, prediction, answers, exact_match, f1):
    scores = score(qa_metric(language, False), [prediction], [answers])
    assert scores == pytest.approx({"exact_match": exact_match, "f1": f1}, abs=1e-3)


def test_squad_versions_differ_on_references_that_normalise_to_nothing():
    assert score(SQuADv1(), [""], [[".", "Paris"]]) == {"exact_match": 100, "f1": 0}
    assert set(score(SQuADv2(), [""], [[".", "Paris"]]).values()) == {0}
    assert set(score(SQuADv2(), [""], [["."]]).values()) == {100}


@pytest.mark.parametrize("language", LANGUAGES)
def test_unanswerable_questions_in_every_language(language):
    questions = ["", "x", "x", "x", ""], [[], [], ["x"], ["y"], ["z"]]
    assert score(qa_metric(language, False), *questions) == {"exact_match": 40, "f1": 40}
    scores = score(qa_metric(language, True), *questions)
    assert scores["f1"] == scores["exact_match"] == 40
    assert scores["no_answer_f1"] == scores["no_answer_exact_match"] == 50
    assert scores["has_answer_f1"] == scores["has_answer_exact_match"] == pytest.approx(100 / 3)


def test_absent_groups_are_not_reported():
    assert "no_answer_f1" not in score(SQuADv2(), ["x"], [["x"]])
    assert "has_answer_f1" not in score(SQuADv2(), ["x"], [[]])


def test_scores_do_not_depend_on_batches_order_or_shards():
    rng = random.Random(0)

    def phrase():
        return " ".join(rng.choices("bcdefg", k=rng.randint(0, 7)))

    questions = [(phrase(), [phrase() for _ in range(rng.randint(0, 3))]) for _ in range(300)]
    whole = score(SQuADv2(), *zip(*questions, strict=True))
    rng.shuffle(questions)
    first, second = SQuADv2(), SQuADv2()
    for prediction, answers in questions:
        rng.choice([first, second]).update([prediction], [answers])
    first.merge_state(second)
    assert score(first, [], []) == whole


def test_half_precision_models_keep_exact_scores():
    scores = score(SQuADv1().to(torch.bfloat16), ["x", "y", "y"], [["x"]] * 3)
    assert scores["f1"] == pytest.approx(100 / 3)


@pytest.mark.parametrize("language", LANGUAGES)
def test_options_reach_torchmetrics(language):
    assert not qa_metric(language, True, sync_on_compute=False).sync_on_compute


def test_bad_input_is_explained():
    with pytest.raises(RelitError, match=f"'fr'.*{', '.join(LANGUAGES)}"):
        qa_metric("fr", False)
    with pytest.raises(RelitError, match=r"'ko'.*ar, de, en, es, hi, vi, zh"):
        MLQA("ko")
    with pytest.raises(RelitError, match="a list of reference answers"):
        KorQuAD().update(["서울"], ["서울"])
    with pytest.raises(RelitError, match="2 predictions but 1"):
        SQuADv1().update(["x", "y"], [["x"]])
