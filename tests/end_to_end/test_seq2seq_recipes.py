"""Whole runs in real processes: the recipes, t5-small, and interruptions."""

import gzip
import json
from pathlib import Path

import pytest
import sacrebleu
from lightning import Trainer, seed_everything
from rouge_score.rouge_scorer import RougeScorer
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from relit import fit
from relit.datamodules import Seq2SeqDataModule
from relit.datamodules.sources.lines import read_lines
from relit.lit_modules import Seq2SeqModule
from tests.conftest import ROOT
from tests.support.processes import Job, layout, relit
from tests.support.resuming import SignalAt, metric_rows, run_state
from tests.support.tiny_qa import write_jsonl
from tests.support.tiny_seq2seq import network, pairs, text_options, tokenizer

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


def sampling_network(kind):
    stock = network(kind, dropout=0.1)
    # Only the model's own generation config asks for sampling, so a resume has to keep that too.
    stock.generation_config.update(do_sample=True, temperature=3.0, max_new_tokens=7)
    return stock


def test_the_summarization_recipe_trains_and_resumes_exactly(tmp_path):
    sampling_network("t5").save_pretrained(tmp_path / "tiny")
    tokenizer("t5").save_pretrained(tmp_path / "tiny")
    options = ["fit", "--config", ROOT / "configs/summarization.yaml", "--model.pretrained=tiny"]
    options += ["--model.lr=1e-2", "--data.batch_size=2", "--trainer.max_epochs=2"]
    for split, count in (("train", 13), ("val", 3), ("test", 13)):
        records = [{"article": p["source"], "highlights": p["target"]} for p in pairs(count)]
        options.append(f"--data.{split}={write_jsonl(tmp_path / f'{split}.jsonl', records)}")
    relit(*options, "--trainer.default_root_dir=whole", cwd=tmp_path)
    options += [
        "--trainer.callbacks+=tests.support.resuming.SignalAt",
        "--trainer.callbacks.step=3",
    ]
    for code in (75, 0):
        relit(*options, "--trainer.default_root_dir=broken", code=code, cwd=tmp_path)

    state = run_state(tmp_path / "whole")
    assert run_state(tmp_path / "broken") == state
    first, last = (float(row["eval_loss"]) for row in state["metrics.csv"] if row["eval_loss"])
    assert last < first and "test/samples.md" in state
    targets, written = [pair["target"] for pair in pairs(13)], predictions(tmp_path / "whole")
    official = map(RougeScorer(["rouge1"], use_stemmer=True).score, targets, written)
    expected = 100 * sum(one["rouge1"].fmeasure for one in official) / 13
    assert expected > 0 and state["all_results.json"]["test_rouge1"] == pytest.approx(expected)


def test_the_translation_recipe_fits_parallel_files_and_knows_when_it_is_finished(tmp_path):
    network("t5", initializer_factor=1.0).save_pretrained(tmp_path / "tiny")
    tokenizer("t5").save_pretrained(tmp_path / "tiny")
    for name, count in (("train", 40), ("val", 3), ("test_2016_flickr", 3)):
        for side, language in (("source", "en"), ("target", "de")):
            text = "\n".join(pair[side] for pair in pairs(count))
            (tmp_path / f"{name}.{language}.gz").write_bytes(gzip.compress(text.encode()))
    options = ["fit", "--config", ROOT / "configs/translation.yaml", "--model.pretrained=tiny"]
    options += ["--model.lr=1e-2", "--data.max_target_length=10"]
    relit(*options, cwd=tmp_path)
    rows = metric_rows(tmp_path / "runs/translation")
    first, _, last = (float(row["eval_loss"]) for row in rows if row["eval_loss"])
    assert last < first and len(predictions(tmp_path / "runs/translation")) == 3
    assert "is finished" in relit(*options, cwd=tmp_path)
    changed = relit(
        *options, "--data.test={source: val.en.gz, target: val.de.gz}", code=1, cwd=tmp_path
    )
    assert "val.en.gz" in changed


def fit_decoder(folder, signal_at):
    seed_everything(0)
    module = Seq2SeqModule(
        sampling_network("gpt2"), lr=1e-2, tokenizer=tokenizer("gpt2"), scorers=["exact_match"]
    )
    data = Seq2SeqDataModule(pairs(7), pairs(3), batch_size=2, **text_options("gpt2"))
    options = {"callbacks": [SignalAt(step=signal_at)], "enable_checkpointing": False}
    fit(Trainer(max_epochs=2, default_root_dir=folder, **options, **layout()), module, data)


def test_a_decoder_resumes_exactly(tmp_path):
    for name, signal_at, code in [("whole", None, 0), ("broken", 3, 75), ("broken", 3, 0)]:
        (outcome,) = Job(fit_decoder, tmp_path / name, signal_at).wait()
        assert outcome.code == code, outcome.output
    state = run_state(tmp_path / "whole")
    assert "eval/predictions.jsonl" in state and run_state(tmp_path / "broken") == state
