"""Named sets through the real command: restarts, ranks, the best checkpoint and later commands."""

import json
from pathlib import Path

import pytest

from relit.run.directory import RunDirectory
from relit.run.ledger import LEDGER_FILE
from tests.support import tiny_qa
from tests.support.processes import relit
from tests.support.resuming import metric_rows, run_state

pytestmark = pytest.mark.slow

BEST = {"monitor": "eval_news_f1", "filename": "best-{step}"}


def configure(folder, monitor=BEST, **data):
    sets = {
        name: tiny_qa.write_jsonl(folder / f"{name}.jsonl", tiny_qa.questions(size, seed=size))
        for name, size in (("web", 9), ("news", 3))
    }
    with Path(sets["news"]).open("a") as file:
        file.write('{"question": \n')
    data = {"val": sets, "test": sets, "bad_records": "skip"} | data
    trainer = {"callbacks": [{"class_path": "ModelCheckpoint", "init_args": monitor}]}
    return tiny_qa.write_config(folder, data=data, trainer=trainer, load_best=True), sets


@pytest.mark.parametrize(("ranks", "streaming", "tick"), [(1, False, 9), (2, True, 6)])
def test_a_stop_between_the_sets_changes_nothing(ranks, streaming, tick, tmp_path):
    config, sets = configure(tmp_path, streaming=streaming)
    fit = "fit", *config, "--trainer.num_sanity_val_steps=0"
    relit(*fit, f"--trainer.default_root_dir={tmp_path / 'whole'}", ranks=ranks)
    stop = "--trainer.callbacks+=tests.support.resuming.SignalAt", "--trainer.callbacks.tick"
    run = tmp_path / "run"
    relit(*fit, *stop, tick - 1, ranks=ranks, code=75)
    assert not (run / "eval").exists()
    renamed = json.dumps({"web": sets["web"], "news": sets["news"], "more": sets["web"]})
    refusal = relit(*fit, f"--data.val={renamed}", ranks=ranks, code=1)
    assert "was 'the sets news, web' and is now 'the sets web, news, more'" in refusal
    relit(*fit, ranks=ranks)
    assert run_state(run) == run_state(tmp_path / "whole")

    results = json.loads((run / "all_results.json").read_text())
    logged = [float(row["eval_news_f1"]) for row in metric_rows(run) if row["eval_news_f1"]]
    assert len(logged) == 2 and results["eval_news_f1"] == pytest.approx(max(logged))
    assert results["test_web_loss"] == results["eval_web_loss"] != results["eval_news_loss"]
    assert [results[f"test_{name}_skipped_records"] for name in sets] == [0, 1]
    skipped = map(json.loads, (run / "skipped.jsonl").read_text().splitlines())
    assert [line["split"] for line in skipped] == ["val.news", "test.news"]
    predicted = [json.loads((run / f"test/{name}/predictions.json").read_text()) for name in sets]
    assert list(map(len, predicted)) == [9, 3]


def test_a_finished_run_knows_its_sets(tmp_path):
    config, sets = configure(tmp_path)
    run = tmp_path / "run"
    (run / "test/news").mkdir(parents=True)
    (run / "test/news/predictions.json").write_text("mine")
    assert "relit did not write" in relit("fit", *config, code=1)
    (run / "test/news/predictions.json").unlink()
    relit("fit", *config)
    state = run_state(run)
    assert "is finished" in relit("fit", *config)
    relit("test", *config)
    relit("validate", *config, f"--data.val={json.dumps({'web': sets['web']})}")
    assert run_state(run).items() >= state.items()
    (beside,) = run.glob("eval-web-*/eval/*/predictions.json")
    assert beside.read_bytes() == (run / "eval/web/predictions.json").read_bytes()

    (run / LEDGER_FILE).unlink()
    assert not RunDirectory(run).is_foreign(run / "test/news/predictions.json")
    tiny_qa.write_jsonl(Path(sets["web"]), tiny_qa.questions(9))
    assert "data.val.web.content was" in relit("fit", *config, code=1)


def test_check_reports_each_set_and_a_monitor_that_names_none(tmp_path):
    config, sets = configure(tmp_path, monitor={"monitor": "eval_f1"})
    output = relit("check", *config, "--examples=1", code=1)
    assert f"the val.web data in {sets['web']}\n  records: 9; bad: 0" in output
    assert f"the test.news data in {sets['news']}\n  bad record: " in output
    assert "as in eval_news_f1 or eval_web_f1" in output
