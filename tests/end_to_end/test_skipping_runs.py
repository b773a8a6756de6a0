"""`bad_records: skip` through the real command: its list and counts survive any restart."""

import json

import pytest

from tests.end_to_end.test_stream_runs import causal, configure, error_line, fit
from tests.support import tiny_causal
from tests.support.resuming import run_state

pytestmark = pytest.mark.slow

SKIP = "--data.bad_records=skip"
BAD = {3: '{"text": ', 11: '{"text": [1]}', 20: '{"tokens": [2, 999]}'}


def with_bad_lines(folder, **options):
    configure(causal, folder, dropout=0.1, train="a.jsonl", val="b.jsonl", **options)
    lines = [json.dumps({"text": f"red {text}"}) for text in tiny_causal.texts(25, longest=9)]
    lines = [BAD.get(number, line) for number, line in enumerate(lines, 1)]
    (folder / "a.jsonl").write_text("\n".join(lines))
    (folder / "b.jsonl").write_text("\n".join(lines[:10]))


def listed(run):
    lines = list(map(json.loads, (run / "skipped.jsonl").read_text().splitlines()))
    results = json.loads((run / "all_results.json").read_text())
    assert (results["train_skipped_records"], results["eval_skipped_records"]) == (3, 1)
    places = [("train", f"a.jsonl, line {n}") for n in BAD] + [("val", "b.jsonl, line 3")]
    assert [(line["split"], line["place"]) for line in lines] == places
    assert "not valid JSON" in lines[0]["cause"] and "999" in lines[2]["cause"]
    return lines


def test_turned_on_at_a_resume_it_gets_a_stream_past_a_bad_record(tmp_path):
    with_bad_lines(tmp_path, seed=1)  # The first bad record is then in the third step.
    fit(tmp_path, "whole", SKIP)
    every_step = ("--trainer.callbacks+=Requeue", "--trainer.callbacks.every_n_steps=1")
    assert "`bad_records: skip`" in error_line(fit(tmp_path, "run", *every_step, code=1))
    assert "resuming at step" in fit(tmp_path, "run", SKIP)
    assert run_state(tmp_path / "run") == run_state(tmp_path / "whole")
    assert listed(tmp_path / "run") == listed(tmp_path / "whole")


@pytest.mark.parametrize("streaming", [False, True])
def test_each_is_listed_once_on_two_ranks_with_workers_through_a_stop(streaming, tmp_path):
    with_bad_lines(tmp_path, streaming=streaming, bad_records="skip", num_workers=1)
    # With one epoch, the second start never meets what the first has left out.
    fit(tmp_path, "run", "--trainer.max_epochs=1", ranks=2, stop_at=3)
    fit(tmp_path, "run", "--trainer.max_epochs=1", ranks=2)
    listed(tmp_path / "run")
