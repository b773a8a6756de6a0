import json
import random

import pytest
import torch

from relit import RelitError
from relit.metrics.qa import MLQA, KorQuAD, SQuADv1, SQuADv2, qa_metric
from relit.metrics.qa_rules import better_language

LANGUAGES = ["ar", "de", "en", "es", "fr", "hi", "ja", "ko", "mlqa-en", "th", "vi", "zh"]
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
        ("ja", "「東京タワー」。", ["東京タワー"], 100, 100),
        ("ja", "東京タワーです", ["東京タワー"], 0, 83.333),
        ("th", "กรุงเทพมหานคร", ["กรุงเทพ"], 0, 70),
        ("fr", "« L’eau de la Seine »", ["eau de Seine"], 100, 100),
        ("fr", "d'Orléans", ["Orléans"], 0, 66.667),
        ("fr", "Laval", ["val"], 0, 0),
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
    with pytest.raises(RelitError, match=f"'xx'.*{', '.join(LANGUAGES)}"):
        qa_metric("xx", False)
    with pytest.raises(RelitError, match=r"'ko'.*ar, de, en, es, hi, vi, zh"):
        MLQA("ko")
    with pytest.raises(RelitError, match="a list of reference answers"):
        KorQuAD().update(["서울"], ["서울"])
    with pytest.raises(RelitError, match="2 predictions but 1"):
        SQuADv1().update(["x", "y"], [["x"]])


def test_the_best_threshold_beats_every_other_and_gives_its_score():
    rng = random.Random(1)
    references = [[" ".join(rng.choices("bcde", k=3))] * rng.randint(0, 1) for _ in range(120)]
    predictions = [
        answers[0] if answers and rng.random() < 0.5 else " ".join(rng.choices("bcde", k=2))
        for answers in references
    ]
    odds = [rng.gauss(-1 if answers else 1, 1.5) for answers in references]

    def at(threshold):
        kept = [text if o <= threshold else "" for text, o in zip(predictions, odds, strict=True)]
        return score(SQuADv2(), kept, references)

    best = SQuADv2().best_thresholds(predictions, references, odds)
    swept = list(map(at, odds))
    for name in ("f1", "exact_match"):
        assert best[f"best_{name}"] == pytest.approx(max(scores[name] for scores in swept))
        assert best[f"best_{name}"] == pytest.approx(at(best[f"best_{name}_threshold"])[name])
        assert min(odds) < best[f"best_{name}_threshold"] < max(odds)


@pytest.mark.parametrize("seed", range(30))
def test_the_tuned_threshold_gives_its_score_with_ties_and_at_the_extremes(seed):
    rng = random.Random(seed)
    references = [rng.choice([[], [], ["b c"], ["the"]]) for _ in range(rng.randint(1, 8))]
    spans = [rng.choice(["b", "b c", "d", "the", ""]) for _ in references]
    odds = [float(rng.randint(-2, 2)) for _ in references]

    def at(threshold):
        kept = [text if o <= threshold else "" for text, o in zip(spans, odds, strict=True)]
        return score(SQuADv2(), kept, references)["f1"]

    tuned = SQuADv2().tuned_threshold(spans, references, odds)
    assert tuned["tuned_f1"] == pytest.approx(max(map(at, range(-3, 3))))
    for error in (-0.1, 0.1):
        assert at(tuned["tuned_null_threshold"] + error) == pytest.approx(tuned["tuned_f1"])


def test_where_answering_nothing_is_best_the_threshold_is_zero():
    best = SQuADv2().best_thresholds(["x", "y"], [[], ["z"]], [-3.0, -2.0])
    assert (best["best_f1"], best["best_f1_threshold"]) == (50, 0)


@pytest.mark.parametrize(
    ("data", "fitting"),
    [(KORQUAD, "ko"), *((f"xquad/xquad.{code}.json", code) for code in ("ar", "en", "hi", "zh"))],
)
def test_rules_that_do_not_fit_the_script_are_noticed(shared_data, data, fitting):
    answers = [each[0] for each in load(shared_data, data, None)[1]]
    assert better_language(fitting, answers) is None
    assert better_language("ko" if fitting == "en" else "en", answers) == fitting


def test_japanese_is_told_from_chinese():
    answers = ["東京タワー", "徳川家康", "1958年", "赤と白"]
    assert better_language("zh", answers) == better_language("en", answers) == "ja"
    assert better_language("ja", answers) is better_language("ja", ["徳川家康"]) is None
    assert better_language("en", ["กรุงเทพ"]) == "th"
    assert better_language("en", ["Москва"]) is better_language("ko", ["1958"]) is None
