"""Training on conversations, and answering, against plain loops and plain transformers."""

import copy
import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import relit
from relit import RelitError
from relit.datamodules import ChatDataModule
from relit.lit_modules import CausalLMModule
from relit.metrics import ExactMatch
from tests.support import tiny_chat as tiny
from tests.support.tiny_causal import trainer
from tests.support.tiny_chat import turns


def plain_loss(network, tokenizer, records):
    """The mean over all answers' tokens, each answer run alone after its generation prompt."""
    total, count = 0.0, 0
    for messages in (record["messages"] for record in records):
        for at in range(1, len(messages), 2):
            prompt = tokenizer.apply_chat_template(messages[:at], add_generation_prompt=True)
            whole = tokenizer.apply_chat_template(messages[: at + 1])["input_ids"][:-1]
            ids, start = torch.tensor([whole]), len(prompt["input_ids"])
            labels = ids.masked_fill(torch.arange(len(whole)) < start, -100)
            total += network(input_ids=ids, labels=labels).loss * (len(whole) - start)
            count += len(whole) - start
    return total / count


@pytest.mark.parametrize(
    ("template", "batch_size", "accumulate", "packing", "streaming"),
    [
        (tiny.PLAIN, 6, 1, True, False),
        (tiny.PLAIN, 2, 3, False, False),
        (tiny.THINKING, 5, 4, True, False),
        (tiny.THINKING, 2, 3, True, True),
    ],
    ids=["one batch", "unpacked", "an example per answer", "streamed"],
)
def test_gradients_equal_a_plain_loops(
    tmp_path, template, batch_size, accumulate, packing, streaming
):
    records, file = tiny.conversations(6), tmp_path / "chats.jsonl"
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    module = tiny.module(template=template, lr=1.0, optimizer=torch.optim.SGD, packing=packing)
    reference = copy.deepcopy(module.model)
    plain_loss(reference, module.tokenizer, records).backward()
    data = ChatDataModule(file, batch_size=batch_size, streaming=streaming)
    trainer(tmp_path, max_steps=1, accumulate_grad_batches=accumulate).fit(module, data)
    for before, after in zip(reference.parameters(), module.model.parameters(), strict=True):
        torch.testing.assert_close(before - after, before.grad, atol=2e-6, rtol=1e-4)


ANSWERS = {"sky?": "blue", "sea?": "so green"}
QUESTIONS = [turns(question) for question in ANSWERS]
RECORDS = [{"prompt": question, "completion": answer} for question, answer in ANSWERS.items()]
GREETING = {"chat_template": "{{ word }}" + tiny.PLAIN, "chat_template_kwargs": {"word": "Hi"}}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A model that knows two answers. Only the data has the template."""
    run = tmp_path_factory.mktemp("chat")
    config = tiny.LLAMA | {"hidden_size": 32, "initializer_range": 0.1}
    module = tiny.module(config, None, lr=1e-2, continuation_metrics={"exact": ExactMatch()})
    data = ChatDataModule(RECORDS * 60, test=RECORDS, batch_size=2, **GREETING)
    relit.fit(trainer(run, max_epochs=2), module, data)
    return run, module


def test_chat_stops_at_the_end_of_the_turn(trained):
    run, module = trained
    assert module.chat(QUESTIONS[0]) == "blue"
    assert module.chat(QUESTIONS, eos_token_id=0) == list(ANSWERS.values())
    assert CausalLMModule(run / "model").chat(QUESTIONS, batch_size=1) == list(ANSWERS.values())
    with pytest.raises(RelitError, match=r"conversation 2: .* nothing to answer"):
        module.chat([QUESTIONS[0], turns("Q", "A")])
    with pytest.raises(RelitError, match="a list of turns"):
        module.chat("sky?")


def test_the_export_has_the_template_and_stops_under_plain_transformers(trained):
    export = trained[0] / "model"
    tokenizer = AutoTokenizer.from_pretrained(export)
    inputs = tokenizer.apply_chat_template(
        QUESTIONS[1], add_generation_prompt=True, return_tensors="pt", word="Hi"
    )
    ids = AutoModelForCausalLM.from_pretrained(export).generate(**inputs, max_new_tokens=30)
    expected = "Hi<bos><turn>user\nsea?<end>\n<turn>assistant\nso green<end>"
    assert tokenizer.decode(ids[0]) == expected


def test_metrics_and_predictions_hold_the_answers(trained, tmp_path):
    run, module = trained
    assert json.loads((run / "test_results.json").read_text())["test_exact"] == 100
    data = ChatDataModule(predict=[{"prompt": "sky?"}, RECORDS[1]], **GREETING)
    trainer(tmp_path).predict(module, data)
    lines = (tmp_path / "predict" / "predictions.jsonl").read_text().splitlines()
    assert list(map(json.loads, lines)) == [
        {"messages": QUESTIONS[0], "prediction": "blue"},
        {"messages": QUESTIONS[1], "prediction": "so green", "reference": "so green"},
    ]


def test_a_resume_refuses_another_template(tmp_path):
    file, records = tmp_path / "template.jinja", tiny.conversations(8)

    def fit(steps):
        data = ChatDataModule(records, batch_size=2, chat_template=file)
        relit.fit(trainer(tmp_path / "run", max_steps=steps), tiny.module(), data)

    file.write_text(tiny.THINKING)
    fit(1)
    file.write_text(tiny.PLAIN)
    with pytest.raises(RelitError, match="chat_template"):
        fit(2)


def test_an_added_token_can_end_a_turn(tmp_path):
    module = tiny.module(template=None, added_tokens=["[over]"])
    data = ChatDataModule(RECORDS, chat_template=tiny.PLAIN.replace("<end>", "[over]"))
    assert data.show_batch(module)[0]["text"].endswith("[over]⟧")
    trainer(tmp_path, max_steps=1).fit(module, data)
    assert module.model.generation_config.eos_token_id == [0, tiny.VOCABULARY]


def test_named_templates_survive_the_export(tmp_path):
    templates = {"default": tiny.PLAIN, "tool_use": tiny.TOOLS}
    data = ChatDataModule([RECORDS[0] | {"tools": [{"name": "add"}]}, RECORDS[1]])
    relit.fit(trainer(tmp_path, max_steps=1), tiny.module(template=templates), data)
    assert AutoTokenizer.from_pretrained(tmp_path / "model").chat_template == templates


@pytest.mark.slow
def test_smollm2s_loss_on_squad_equals_a_plain_loops(tmp_path, shared_data):
    article = json.loads((shared_data / "squad" / "dev-v1.1.rebuilt.json").read_bytes())["data"][1]
    records = []
    for paragraph in sorted(article["paragraphs"], key=lambda one: len(one["context"]))[:2]:
        pairs = [(qa["question"], qa["answers"][0]["text"]) for qa in paragraph["qas"][:2]]
        texts = [text for pair in pairs for text in pair]
        records.append({"messages": turns(f"{paragraph['context']}\n\n{texts[0]}", *texts[1:])})
    module = CausalLMModule("HuggingFaceTB/SmolLM2-135M-Instruct")
    (result,) = trainer(tmp_path).test(module, ChatDataModule(test=records), verbose=False)
    with torch.no_grad():
        expected = plain_loss(module.model.eval(), module.tokenizer, records)
    assert result["test_loss"] == pytest.approx(expected.item(), abs=1e-5)
