"""The chat recipe through the command line, with a base model and a template in a file."""

import json
import sys
from unittest import mock

import pytest

from relit.cli import RelitCLI
from tests.conftest import ROOT
from tests.support import tiny_chat as tiny
from tests.support.resuming import run_state


@pytest.mark.slow
def test_it_resumes_exactly_and_predicts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base = tiny.module(tiny.LLAMA | {"attention_dropout": 0.1}, None)
    base.model.save_pretrained("base")
    base.tokenizer.save_pretrained("base")
    (tmp_path / "template.jinja").write_text(tiny.DATED)
    names = {"user": "human", "assistant": "gpt"}
    records = [
        {"conversations": [{"from": names[m["role"]], "value": m["content"]} for m in messages]}
        for messages in (record["messages"] for record in tiny.conversations(20))
    ]
    (tmp_path / "sharegpt.json").write_text(json.dumps(records))
    (tmp_path / "questions.jsonl").write_text('{"prompt": "red"}\n{"prompt": "blue"}\n')
    options = [f"--config={ROOT}/configs/chat.yaml", "--model.pretrained=base"]
    options += ["--data.train=sharegpt.json", "--data.predict=questions.jsonl"]
    options += ["--data.chat_template=template.jinja", "--model.generation={max_new_tokens: 3}"]
    options += ["--model.continuation_metrics={squad: {class_path: relit.metrics.SQuADv1}}"]

    def command(name, run, *more):
        with mock.patch.object(sys, "argv", ["relit"]):
            RelitCLI([name, *options, f"--trainer.default_root_dir={run}", *more])

    command("fit", "whole")
    signal = ["--trainer.callbacks+=tests.support.resuming.SignalAt", "--trainer.callbacks.step=2"]
    with pytest.raises(SystemExit, match="75"):
        command("fit", "resumed", *signal)
    command("fit", "resumed")
    assert run_state(tmp_path / "resumed") == run_state(tmp_path / "whole")
    for name in ("chat_template.jinja", "generation_config.json", "tokenizer_config.json"):
        whole, resumed = (tmp_path / run / "model" / name for run in ("whole", "resumed"))
        assert resumed.read_bytes() == whole.read_bytes()
    assert "eval_squad_f1" in json.loads((tmp_path / "whole" / "all_results.json").read_text())

    command("predict", "resumed")
    lines = (tmp_path / "resumed" / "predict" / "predictions.jsonl").read_text().splitlines()
    assert [json.loads(line)["messages"] for line in lines] == [
        tiny.turns("red"),
        tiny.turns("blue"),
    ]
