"""The recipes through the real command: with t5-small, and interrupted."""

import json
from pathlib import Path

import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from relit.datamodules._files import read_lines
from tests.conftest import ROOT
from tests.processes import relit
from tests.resuming import run_state
from tests.tiny_qa import write_jsonl
from tests.tiny_seq2seq import network, pairs, tokenizer

pytestmark = pytest.mark.slow


def predictions(folder):
    lines = Path(folder, "test", "predictions.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(line)["prediction"] for line in lines]


def test_t5_small_translates_as_transformers_does(shared_data, tmp_path):
    sides = {}
    for side, language in (("source", "en"), ("target", "de")):
        sides[side] = list(read_lines(shared_data / f"multi30k/test_2016_flickr.{language}.gz"))[:3]
        (tmp_path / side).write_text("\n".join(sides[side]), encoding="utf-8")
    config = ROOT / "configs/translation.yaml"
    relit("test", "--config", config, "--data.test={source: source, target: target}", cwd=tmp_path)
    model = AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    words, expected = AutoTokenizer.from_pretrained("google-t5/t5-small"), []
    for source in sides["source"]:
        inputs = words(f"translate English to German: {source}", return_tensors="pt")
        (ids,) = model.generate(**inputs, num_beams=4, max_new_tokens=128)
        expected.append(words.decode(ids, skip_special_tokens=True))
    run = tmp_path / "runs/translation"
    assert predictions(run) == expected
    bleu = json.loads((run / "test_results.json").read_text())["test_bleu"]
    assert bleu == pytest.approx(sacrebleu.corpus_bleu(expected, [sides["target"]]).score)
    assert bleu > 15


@pytest.mark.parametrize(
    ("recipe", "kind", "ranks"), [("summarization", "t5", 1), ("translation", "gpt2", 2)]
)
def test_a_recipe_trains_and_resumes_exactly(recipe, kind, ranks, tmp_path):
    stock = network(kind, dropout=0.1)
    # Only the model's own generation config asks for sampling, so a resume has to keep that too.
    stock.generation_config.update(do_sample=True, temperature=3.0, max_new_tokens=7)
    stock.save_pretrained(tmp_path / "tiny")
    tokenizer(kind).save_pretrained(tmp_path / "tiny")
    names = ("article", "highlights") if recipe == "summarization" else ("source", "target")
    options = ["fit", "--config", ROOT / f"configs/{recipe}.yaml", "--model.pretrained=tiny"]
    options += ["--model.lr=1e-2", "--data.batch_size=2", "--trainer.max_epochs=2"]
    options += ["--trainer.enable_progress_bar=false"]
    if kind == "gpt2":
        options += ["--data.separator== ", "--data.max_target_length=12"]
    for split, count in (("train", 13), ("val", 3), ("test", 3)):
        records = [dict(zip(names, pair.values(), strict=True)) for pair in pairs(count)]
        options.append(f"--data.{split}={write_jsonl(tmp_path / f'{split}.jsonl', records)}")

    def fit(folder, *more, code=0):
        root = f"--trainer.default_root_dir={folder}"
        relit(*options, root, *more, ranks=ranks, code=code, cwd=tmp_path)

    fit("whole")
    signal = ["--trainer.callbacks+=tests.resuming.SignalAt", "--trainer.callbacks.step=3"]
    fit("broken", *signal, code=75)
    fit("broken", *signal)
    state = run_state(tmp_path / "whole")
    assert run_state(tmp_path / "broken") == state
    first, last = (float(row["eval_loss"]) for row in state["metrics.csv"] if row["eval_loss"])
    assert last < first and "test/samples.md" in state
    targets, written = [pair["target"] for pair in pairs(3)], predictions(tmp_path / "whole")
    if recipe == "summarization":
        official = map(RougeScorer(["rouge1"], use_stemmer=True).score, targets, written)
        name, expected = "rouge1", 100 * sum(one["rouge1"].fmeasure for one in official) / 3
    else:
        name, expected = "chrf", sacrebleu.corpus_chrf(written, [targets]).score
    assert expected > 0 and state["all_results.json"][f"test_{name}"] == pytest.approx(expected)
