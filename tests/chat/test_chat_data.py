"""What ChatDataModule reads, and which tokens it makes targets."""

import json
import re
from datetime import datetime
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers.utils import chat_template_utils

from relit import RelitError
from relit.datamodules import ChatDataModule
from tests.support import tiny_chat as tiny
from tests.support.tiny_chat import turns

TWO = turns("Q1", "A1", "Q2", "A2")
FIRST = "<bos><turn>user\nQ1<end>\n<turn>assistant\n"
SECOND = "\n<turn>user\nQ2<end>\n<turn>assistant\n"
BOTH = f"{FIRST}⟦A1<end>⟧{SECOND}⟦A2<end>⟧"
CALL = {"name": "add", "arguments": {"a": 1}}


def shown(source, template=tiny.PLAIN, split="test", **options):
    data = ChatDataModule(**{split: source}, tokenizer=tiny.tokenizer(template), **options)
    return [row["text"] for row in data.show_batch(split=split, limit=8)]


def chat(messages, **fields):
    return [{"messages": messages, **fields}]


def targets(texts):
    return [run for text in texts for run in re.findall("⟦(.*?)⟧", text, re.DOTALL)]


# Templates.


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (tiny.PLAIN, [BOTH]),
        (tiny.DATED, [BOTH.replace("<bos>", "<bos>1 Jan 2025")]),
        (tiny.LONGER_PROMPT, [BOTH]),
        (tiny.CLOSING, ["user: Q1<end><bot>⟦A1<end>⟧user: Q2<end><bot>⟦A2<end>⟧"]),
        (tiny.THINKING, [f"{FIRST}⟦[think]A1<end>⟧", f"{FIRST}A1<end>{SECOND}⟦[think]A2<end>⟧"]),
        (tiny.FINAL_TOKEN, [f"{FIRST}⟦A1<final>⟧", f"{FIRST}A1<end>{SECOND}⟦A2<final>⟧"]),
    ],
    ids=["plain", "dated", "longer prompt", "closing", "thinking", "final token"],
)
def test_targets_are_each_answer_and_its_end_token(template, expected):
    assert shown(chat(TWO), template) == expected


def test_an_answer_is_found_by_its_place_and_not_by_its_words():
    echo = turns("user", "user", "assistant", "<turn>user")
    for template in (tiny.PLAIN, tiny.LONGER_PROMPT):
        assert targets(shown(chat(echo), template)) == ["user<end>", "<turn>user<end>"]


def test_leading_spaces_that_merge_with_the_header():
    spaced = chat(turns("Q", "  é答"))
    assert targets(shown(spaced)) == ["\n  é答<end>"]
    assert targets(shown(spaced, tiny.LONGER_PROMPT)) == ["\n  é答<end>"]
    assert shown(spaced, tiny.CLOSING) == ["user: Q<end><bot>⟦é答<end>⟧"]


def test_system_and_tool_turns_are_context_and_calls_are_targets():
    as_an_api_sends_it = {"id": "1", "function": CALL | {"arguments": '{"a": 1}'}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Sum?"}]},
        {"role": "assistant", "content": None, "tool_calls": [as_an_api_sends_it]},
        {"role": "tool", "content": 'it is "1"'},
        {"role": "assistant", "content": "One"},
    ]
    (text,) = shown(chat(messages, tools=[{"name": "add"}]), tiny.TOOLS)
    assert targets([text]) == [json.dumps(CALL) + "<call>", "One<end>"]
    assert text.startswith('<bos>[{"name": "add"}]<turn>system\nBe brief.<end>\n<turn>user\nSum?')
    sharegpt = [
        {"from": "human", "value": "Sum?"},
        {"from": "function_call", "value": json.dumps(CALL)},
        {"from": "observation", "value": 'it is "1"'},
        {"from": "gpt", "value": "One"},
    ]
    record = {"conversations": sharegpt, "system": "Be brief.", "tools": '[{"name": "add"}]'}
    assert shown([record], tiny.TOOLS) == [text]


@pytest.mark.parametrize(
    ("template", "record", "cause"),
    [
        (None, {}, "has no chat template"),
        ("{% for m in messages %}{{ m.content }}. {% endfor %}", {}, "could not learn to stop"),
        ("{{ messages[0].content }}<end>", {}, "does not write the assistant's answer"),
        ("{% for %}", {}, "the chat template fails"),
        (tiny.PLAIN.replace("{{ bos_token }}", "{{ messages | length }}"), {}, "cannot be told"),
        (tiny.PLAIN.replace("m.content", "m.content[-10:]"), {}, "turn 2: .* whole answer"),
        (
            tiny.PLAIN.replace("in messages", "in messages if m.role != 'system'"),
            {"system": "Be brief."},
            "turn 1: .* does not write this system turn",
        ),
        (
            "{{ raise_exception('No system role') if messages[0].role == 'system' }}" + tiny.PLAIN,
            {"system": "Be brief."},
            "item 1.*No system role",
        ),
        (tiny.PLAIN, {"tools": [{"name": "add"}]}, "does not write the tools"),
        (
            tiny.PLAIN,
            {"messages": [*turns("Q"), {"role": "assistant", "tool_calls": [CALL]}]},
            "does not write its tool calls",
        ),
    ],
)
def test_a_template_that_would_lose_something_is_refused(template, record, cause):
    with pytest.raises(RelitError, match=cause):
        shown([{"messages": turns("Q", "A rather long answer")} | record], template)


def test_the_template_may_be_text_or_a_file_and_keys_the_cache(tmp_path):
    file = tmp_path / "template.jinja"
    file.write_bytes(b"\xef\xbb\xbf" + tiny.PLAIN.replace("\n", "\r\n").encode())
    for given in (tiny.PLAIN, file, str(file)):
        assert shown(chat(TWO), None, chat_template=given) == [BOTH]
    file.write_text("{{ greeting }}" + tiny.PLAIN)
    for word in ("Hi", "Yo"):
        options = {"chat_template": file, "chat_template_kwargs": {"greeting": word}}
        assert shown(chat(TWO), **options) == [word + BOTH]
    with pytest.raises(RelitError, match="neither a Jinja template nor a readable"):
        shown(chat(TWO), chat_template="missing.jinja")


def test_the_day_changes_nothing(tmp_path, monkeypatch):
    class Later(datetime):
        @classmethod
        def now(cls, tz=None):
            return cls(2040, 6, 7)

    today = shown(chat(TWO), tiny.DATED, cache_dir=tmp_path / "today")
    monkeypatch.setattr(chat_template_utils, "datetime", Later)
    assert "7 Jun 2040" in tiny.tokenizer(tiny.DATED).apply_chat_template(TWO, tokenize=False)
    assert shown(chat(TWO), tiny.DATED, cache_dir=tmp_path / "later") == today


# Records.


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_each_kind_of_record_loaded_and_streamed(tmp_path, suffix, streaming):
    sharegpt = [{"from": "human", "value": "Q1"}, {"from": "gpt", "value": "A1"}]
    records = [
        {"messages": TWO, "conversations": None, "prompt": None, "completion": None},
        {"conversations": sharegpt},
        {"prompt": "Q1", "completion": "[1, 2]"},
    ]
    file = tmp_path / f"chats.{suffix}"
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(records), file)
    else:
        file.write_text("".join(json.dumps(record) + "\n" for record in records))
    texts = shown(
        file, streaming=streaming, shard_cache_dir=tmp_path / "shards" if streaming else None
    )
    assert texts == [BOTH, f"{FIRST}⟦A1<end>⟧", f"{FIRST}⟦[1, 2]<end>⟧"]


def test_a_table_with_alpacas_columns(tmp_path):
    (tmp_path / "chats.csv").write_text("instruction,input,output\nQ1,,A1\n")
    columns = {"prompt": ["instruction", "input"], "completion": "output"}
    assert shown(tmp_path / "chats.csv", columns=columns) == [f"{FIRST}⟦A1<end>⟧"]


def test_bad_records_can_be_skipped():
    records = [*chat(turns("Q", "")), *chat(turns("Q", "A<end>")), *chat(TWO) * 98]
    assert shown(records, bad_records="skip") == [BOTH] * 8


def test_answers_in_a_prompt_or_of_weight_zero_are_context():
    expected = [f"{FIRST}A1<end>{SECOND}⟦A2<end>⟧"]
    assert shown([{"prompt": TWO[:3], "completion": TWO[3:]}]) == expected
    assert shown(chat([TWO[0], TWO[1] | {"weight": 0}, *TWO[2:]])) == expected


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": [TWO[0], {"role": "robot", "content": "A"}]}, "turn 2: its role is 'robot'"),
        ({"messages": turns("Q", " \n")}, "turn 2: the assistant's answer is empty"),
        ({"messages": turns("Q", None)}, "turn 2: it has no content"),
        ({"messages": turns("Q", "A<end>")}, "turn 2: the answer holds the end-of-turn token"),
        ({"messages": turns([{"type": "image"}], "A")}, "turn 1: its content must be text"),
        ({"messages": turns("Q")}, "no assistant turn"),
        ({"messages": TWO[1:]}, "nothing prompts it"),
        ({"messages": "Hello"}, "a list of turns"),
        ({"messages": ["Q", "A"]}, "turn 1: it must have a role and a content"),
        ({"prompt": "Q", "completion": ""}, "answer is empty"),
        ({"question": "Q"}, "it needs the field 'messages'"),
    ],
)
def test_a_bad_record_is_named(record, cause):
    with pytest.raises(RelitError, match=f"item 2.*{cause}"):
        shown([*chat(TWO), record, *chat(TWO)])


@pytest.mark.parametrize("template", [tiny.PLAIN, tiny.THINKING], ids=["plain", "thinking"])
def test_a_long_conversation_loses_whole_turns_and_is_counted(template, caplog):
    tokenizer = tiny.tokenizer(template)
    # The template's last newline is not part of an example.
    exact = len(tokenizer.apply_chat_template(TWO)["input_ids"]) - 1
    records = [*chat(TWO), *chat(turns("Q" * exact, "A0"))]
    for length, answers in ((exact, ["A1", "A2"]), (exact - 1, ["A1"])):
        caplog.clear()
        runs = targets(shown(records, template, max_length=length))
        assert [run.removeprefix("[think]") for run in runs] == [f"{a}<end>" for a in answers]
        assert "ends past max_length were skipped: 1" in caplog.text
        assert ("from their end to fit max_length: 1" in caplog.text) == (length < exact)


def test_a_giant_turn_is_cut_without_being_tokenised(caplog):
    tokenizer = tiny.tokenizer()
    data = ChatDataModule(test=chat(turns("Q1", "A1", "Q " * 10**5, "A2")), tokenizer=tokenizer)
    data.max_length, call = 64, type(tokenizer).__call__
    with mock.patch.object(type(tokenizer), "__call__", autospec=True, side_effect=call) as spy:
        assert data.show_batch(split="test") == [{"text": f"{FIRST}⟦A1<end>⟧"}]
    assert max(len(one.args[1]) for one in spy.call_args_list) < 100
    assert "from their end to fit max_length: 1" in caplog.text


def test_a_prompt_ends_with_the_generation_prompt():
    records = [*chat(TWO[:1]), *chat(TWO[:2]), {"prompt": "Q1"}]
    assert shown(records, tiny.LONGER_PROMPT, "predict") == [FIRST + "[think]"] * 3
