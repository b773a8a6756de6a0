"""Streams through the real command: interrupted, moved between ranks, and given bad data."""

import json

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file

from tests.conftest import ROOT
from tests.support import tiny_causal, tiny_qa, tiny_seq2seq
from tests.support.processes import Job, _command, relit
from tests.support.resuming import metric_rows, run_state
from tests.support.streams import write, write_mds

pytestmark = pytest.mark.slow

# 25 records, so that on three ranks the last step leaves two of them idle.
SHARDS = [slice(0, 9), slice(9, 9), slice(9, 10), slice(10, 18), slice(18, 25)]
GLOBAL_BATCH = 6


def causal(folder, dropout):
    texts = [text * (n % 5 > 0) for n, text in enumerate(tiny_causal.texts(25, longest=40))]
    for number, rows in enumerate(SHARDS):
        write(folder / f"data/{number}.jsonl.zst", [{"text": text} for text in texts[rows]])
    tiny_causal.tokenizer().save_pretrained(folder / "words")
    config = tiny_causal.GPT2 | dict.fromkeys(tiny_causal.NO_DROPOUT, dropout)
    return "CausalLMModule", {"pretrained": config, "tokenizer": "words"}, "CausalLMDataModule", {}


def seq2seq(folder, dropout):
    for number, rows in enumerate(SHARDS):
        write(folder / f"data/{number}.parquet", tiny_seq2seq.pairs(25)[rows])
    tiny_seq2seq.network("t5", dropout, initializer_factor=1.0).save_pretrained(folder / "tiny")
    tiny_seq2seq.tokenizer("t5").save_pretrained(folder / "tiny")
    model = {"pretrained": "tiny", "generation": {"max_new_tokens": 3}}
    return "Seq2SeqModule", model, "Seq2SeqDataModule", {}


def screenshots(folder, dropout):
    texts = tiny_causal.texts(25, longest=4)
    rows = [{"tokens": np.array(list(text.encode()), "<u2").tobytes()} for text in texts]
    write_mds(folder / "data", [rows[some] for some in SHARDS], {"tokens": "bytes"}, zipped=True)
    sizes = {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 8,
    }
    config = {part + name: n for part in ("", "decoder_", "text_") for name, n in sizes.items()}
    config |= {"model_type": "relit_pixel_mae", "image_width": 192, "num_channels": 1}
    config |= {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    data = {"token_dtype": "uint16", "max_length": 12, "rendering": {"prefix": ""}}
    return (
        "PixelMAEModule",
        {"pretrained": config, "tokenizer": "bytes"},
        "ScreenshotDataModule",
        data,
    )


def question_answering(folder, dropout):
    for number, rows in enumerate(SHARDS):
        write(folder / f"data/{number}.jsonl", tiny_qa.questions(25, longest=40)[rows])
    model = {"pretrained": tiny_qa.save_model(folder / "tiny")}
    return "QAModule", model, "QADataModule", tiny_qa.WINDOWS


def configure(task, folder, dropout, **more):
    module, model, datamodule, data = task(folder, dropout)
    # Adam would blow up the rounding noise in gradients that should be zero.
    model = model | {"lr": 0.05, "optimizer": {"class_path": "torch.optim.SGD"}}
    data = data | {"train": "data", "streaming": True, "shuffle_window": 2} | more
    config = {
        "model": {"class_path": module, "init_args": model},
        "data": {"class_path": datamodule, "init_args": data | {"shard_cache_dir": "shards"}},
        "trainer": {"max_epochs": 2, "log_every_n_steps": 1, "num_sanity_val_steps": 0},
    }
    config["trainer"] |= {"enable_progress_bar": False, "enable_model_summary": False}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))


def fit(folder, run, *more, ranks=1, accumulate=1, stop_at=None, code=0):
    options = [f"--data.batch_size={GLOBAL_BATCH // ranks // accumulate}"]
    options += [
        f"--trainer.accumulate_grad_batches={accumulate}",
        f"--trainer.default_root_dir={run}",
    ]
    if stop_at is not None:
        options += [
            "--trainer.callbacks+=tests.support.resuming.SignalAt",
            "--trainer.callbacks.with_workers=true",
        ]
        options += [f"--trainer.callbacks.step={stop_at}"]
    code = 75 if stop_at else code
    return relit("fit", "--config=config.yaml", *options, *more, ranks=ranks, code=code, cwd=folder)


def error_line(output):
    assert "Traceback" not in output
    (line,) = (line for line in output.splitlines() if line.startswith("relit: error: "))
    return line


@pytest.mark.parametrize("task", [screenshots, seq2seq, causal])
def test_a_resume_on_the_same_layout_is_byte_exact(task, tmp_path):
    configure(task, tmp_path, dropout=0.1, val_fraction=0.15)
    fit(tmp_path, "whole", accumulate=2)
    fit(tmp_path, "broken", "--data.num_workers=1", accumulate=2, stop_at=2)
    if task is causal:  # Straight after a resume, and then in the next epoch.
        fit(tmp_path, "broken", accumulate=2, stop_at=3)
        fit(tmp_path, "broken", accumulate=2, stop_at=5)
    fit(tmp_path, "broken", accumulate=2)
    assert run_state(tmp_path / "broken") == run_state(tmp_path / "whole")


@pytest.mark.parametrize("task", [screenshots, seq2seq, causal])
def test_two_then_one_then_three_ranks_match_an_unbroken_run(task, tmp_path):
    configure(task, tmp_path, dropout=0.0)
    fit(tmp_path, "whole")
    fit(tmp_path, "moved", ranks=2, stop_at=2)
    refusal = fit(tmp_path, "moved", "--data.batch_size=3", code=1)
    assert "global batch was 6 and is now 3" in error_line(refusal)
    fit(tmp_path, "moved", accumulate=3, stop_at=7)
    fit(tmp_path, "moved", ranks=3)
    runs = tmp_path / "whole", tmp_path / "moved"
    whole, moved = ([float(row["loss"]) for row in metric_rows(run) if row["loss"]] for run in runs)
    assert len(set(whole)) == 10 and moved == pytest.approx(whole, rel=1e-4)
    weights = (load_file(run / "model/model.safetensors") for run in runs)
    torch.testing.assert_close(*weights, rtol=1e-4, atol=1e-5)


def test_three_ranks_score_a_stream_as_one_scores_the_loaded_data(tmp_path):
    configure(question_answering, tmp_path, 0.0, test="data", batch_size=2)
    results = {}
    for ranks, streaming in ((1, False), (3, True)):
        options = f"--data.streaming={streaming}", f"--trainer.default_root_dir={ranks}"
        relit("test", "--config=config.yaml", *options, ranks=ranks, cwd=tmp_path)
        scores = json.loads((tmp_path / f"{ranks}/test_results.json").read_text())
        answers = json.loads((tmp_path / f"{ranks}/test/predictions.json").read_text())
        results[streaming] = [scores["test_loss"], scores["test_f1"]], list(answers.items())
    assert results[True][0] == pytest.approx(results[False][0], rel=1e-5)
    assert results[True][1] == results[False][1] and len(results[True][1]) == 25


def test_the_mixture_overlay_trains_and_a_changed_shard_stops_its_resume(tmp_path):
    configure(causal, tmp_path, 0.0, train="domains")
    overlay = ROOT / "configs/overlays/mixture.yaml"
    for name in yaml.safe_load(overlay.read_text())["data"]["init_args"]["mixture"]:
        rows = [{"tokens": [2, 3, 4, len(name)]}] * 4
        write_mds(tmp_path / "domains" / name, [rows], {"tokens": "ndarray:uint16"})
    options = "--config", overlay, "--data.epoch_size=18"
    fit(tmp_path, "run", *options)
    assert json.loads((tmp_path / "run/train_results.json").read_text())["train_samples"] == 36
    write(tmp_path / "domains/wiki/index.json", [{"tokens": [2, 3]}])
    (tmp_path / "domains/wiki/shard.00000.mds").unlink()
    refusal = fit(tmp_path, "run", *options, "--trainer.max_epochs=3", code=1)
    assert "domains/wiki/shard.00000.mds is missing" in error_line(refusal)


def test_a_bad_record_in_one_ranks_worker_ends_every_rank_with_one_line(tmp_path):
    configure(causal, tmp_path, 0.0, num_workers=1, batch_size=3)
    write(tmp_path / "data/5.jsonl", [{"text": "red"}, {"tokens": [2, 999]}])
    options = ["fit", "--config=config.yaml", "--trainer.accelerator=cpu", "--trainer.devices=2"]
    outcomes = Job(_command, options, ranks=2, cwd=tmp_path).wait()
    assert [one.code for one in outcomes] == [1, 1]
    other, cause = sorted(error_line(one.output) for one in outcomes)
    assert "data/5.jsonl, line 2: token 1 has the id 999, outside the model's vocabulary" in cause
    assert "another rank" in other
