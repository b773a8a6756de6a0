"""BLEU, chrF and ROUGE against published values and the scorers' public functions."""

import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

from relit import RelitError
from relit.datamodules.sources.lines import read_lines
from relit.metrics import BLEU, ROUGE, ChrF, ExactMatch

MULTI30K, WMT14 = "multi30k/test_2016_flickr.{}.gz", "wmt14/newstest2014.{}"


def thinned(text):
    return " ".join(word for number, word in enumerate(text.split(), 1) if number % 5)


def scored(metric, predictions, references, batch=300):
    for start in range(0, len(predictions), batch):
        metric.update(predictions[start : start + batch], references[start : start + batch])
    result = metric.compute()
    return {k: v.item() for k, v in result.items()} if isinstance(result, dict) else result.item()


@pytest.mark.parametrize(
    ("files", "copied", "thin"), [(MULTI30K, 0.4783, 53.3447), (WMT14, 2.7545, 52.2218)]
)
def test_bleu_reference_values(shared_data, files, copied, thin):
    english, german = (list(read_lines(shared_data / files.format(side))) for side in ("en", "de"))
    assert scored(BLEU(), english, german) == pytest.approx(copied, abs=1e-4)
    assert scored(BLEU(), list(map(thinned, german)), german) == pytest.approx(thin, abs=1e-4)
    if files == MULTI30K:  # So small a set needs sacrebleu's smoothing.
        assert scored(BLEU(), english[:8], german[:8]) == pytest.approx(0.9938, abs=1e-4)


def test_uneven_numbers_of_references_score_as_in_sacrebleu():
    predictions = ["the cat sat on the mat", "", "A dog runs in the park."]
    references = [["a cat sat on a mat", "the cat sat on a rug"], ["hi"], ["a dog runs in a park."]]
    streams = [[each[0] for each in references], [references[0][1], None, None]]
    for metric, expected in [
        (BLEU(), sacrebleu.corpus_bleu(predictions, streams)),
        (
            BLEU("char", True),
            sacrebleu.BLEU(True, tokenize="char").corpus_score(predictions, streams),
        ),
        (ChrF(), sacrebleu.corpus_chrf(predictions, streams)),
        (ChrF(word_order=2), sacrebleu.corpus_chrf(predictions, streams, word_order=2)),
    ]:
        assert scored(metric, predictions, references, 2) == pytest.approx(expected.score)


@pytest.mark.parametrize("stem", [False, True])
def test_rouge_equals_rouge_score_on_english(shared_data, stem):
    lines = list(read_lines(shared_data / WMT14.format("en")))
    lines = lines[:40] + [line for line in lines if not line.isascii()][:40]
    references = [f"{a}\n{b}" for a, b in zip(lines[::2], lines[1::2], strict=True)]
    predictions = ["\n".join(map(thinned, text.split("\n")[::-1])) + " runs" for text in references]
    found = scored(ROUGE(stem=stem), predictions, references, 7)
    official = list(map(RougeScorer(list(found), use_stemmer=stem).score, references, predictions))
    assert list(found) == ["rouge1", "rouge2", "rougeL", "rougeLsum"]
    for kind, value in found.items():
        assert value == pytest.approx(100 * sum(s[kind].fmeasure for s in official) / len(official))


@pytest.mark.parametrize(
    ("reference", "prediction", "rouge1"),
    [
        ("나는 서울에 산다", "나는 부산에 산다", 200 / 3),
        ("मैं दिल्ली में रहता हूँ।", "मैं दिल में रहता हूँ", 80),
        ("Я живу в Москве.", "я живу в Казани", 75),
        ("我住在北京。", "我住在南京", 80),
        ("コーヒーです", "コーラです", 800 / 11),
        ("أنا أسكن في القاهرة", "أنا أسكن في بيروت", 75),
    ],
)
def test_rouge_counts_the_words_of_other_scripts(reference, prediction, rouge1):
    assert set(scored(ROUGE(), [reference], [reference]).values()) == {100}
    assert scored(ROUGE(), [prediction], [reference])["rouge1"] == pytest.approx(rouge1)


def test_rouge_can_keep_accents():
    assert scored(ROUGE(), ["schön"], ["schün"])["rouge1"] == 100  # As rouge-score has it.
    assert scored(ROUGE(accents=True), ["schön"], ["schün"])["rouge1"] == 0
    assert scored(ROUGE(accents=True), ["scho\u0308n"], ["Schön"])["rouge1"] == 100


def test_exact_match_takes_any_reference_and_minds_case():
    assert scored(ExactMatch(), [" a b\n", "A", "c", ""], [["x", "a b"], "a", "c", "d"]) == 50


def test_bleu_warns_of_chinese_split_at_spaces(caplog):
    text = ["我住在北京的中心"]
    assert scored(BLEU("zh"), text, text) == pytest.approx(100) and not caplog.text
    assert scored(BLEU(), text, text) == 0 and 'tokenize="zh"' in caplog.text


@pytest.mark.parametrize("arguments", [("ab", ["a", "b"]), (["a"], ["a", "b"]), (["a"], [[]])])
def test_misshapen_input_is_refused(arguments):
    with pytest.raises(RelitError, match="list of predictions"):
        ChrF().update(*arguments)
