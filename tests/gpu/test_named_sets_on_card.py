"""Named validation and test sets on a card."""

import json

import pytest

from tests.gpu.test_recipes import command
from tests.support import tiny_qa

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def results_together_and_alone(folder):
    sets = {
        name: tiny_qa.write_jsonl(folder / f"{name}.jsonl", tiny_qa.questions(size, seed=size))
        for name, size in (("web", 9), ("news", 3))
    }
    trainer = {"accelerator": "cuda", "devices": 1, "max_epochs": 1, "deterministic": True}
    _, config = tiny_qa.write_config(folder, data={"val": sets, "test": sets}, trainer=trainer)
    command("fit", config, folder / "together")
    command("fit", config, folder / "alone", f"--data.val={sets['news']}", "--data.test=null")
    return [
        json.loads((folder / r / "all_results.json").read_text()) for r in ("together", "alone")
    ]


def test_a_named_set_scores_as_it_does_alone(on_card, tmp_path):
    pytest.importorskip("jsonargparse")
    together, alone = on_card(results_together_and_alone, tmp_path)
    for metric in ("loss", "f1", "exact_match"):
        expected = pytest.approx(alone[f"eval_{metric}"], rel=1e-4)
        assert together[f"eval_news_{metric}"] == together[f"test_news_{metric}"] == expected
    assert together["eval_web_loss"] != together["eval_news_loss"]
    assert (tmp_path / "together/eval/web").is_dir() and (tmp_path / "together/test/news").is_dir()
