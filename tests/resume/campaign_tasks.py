"""The tasks of the random campaign. To add one, give it a function and a row in `TASKS`."""

from collections.abc import Callable
from typing import NamedTuple

from relit import datamodules, lit_modules
from tests.support import tiny_causal, tiny_chat, tiny_pixels, tiny_qa, tiny_seq2seq


class Task(NamedTuple):
    # Makes records, from a count and a `seed`.
    records: Callable
    # Makes the module and its DataModule, from the latter's common arguments.
    build: Callable


def small_bert():
    sizes = tiny_pixels.SIZES | {"max_position_embeddings": 64}
    words = tiny_qa.tokenizer()
    config = {"model_type": "bert", "vocab_size": len(words), **sizes}
    return {"pretrained": config, "tokenizer": words}


def question_answering(**data):
    module = lit_modules.QAModule(lr=1e-2, **small_bert())
    return module, datamodules.QADataModule(**data, **tiny_qa.WINDOWS)


def labelled_texts(count, seed):
    texts = tiny_causal.texts(count, seed=seed)
    return [{"text": text, "label": "ab"[number % 2]} for number, text in enumerate(texts)]


def text_classifier(**data):
    module = lit_modules.TextClassifierModule(lr=1e-2, **small_bert())
    return module, datamodules.TextClassifierDataModule(**data, classes=["a", "b"])


def causal_texts(count, seed):
    return [{"text": text} for text in tiny_causal.texts(count, seed=seed)]


def causal_lm(**data):
    return tiny_causal.module(tiny_causal.GPT2, lr=1e-2), datamodules.CausalLMDataModule(**data)


def chat(**data):
    module = tiny_chat.module(tiny_chat.LLAMA | {"attention_dropout": 0.1}, None, lr=1e-2)
    return module, datamodules.ChatDataModule(**data, chat_template=tiny_chat.DATED)


def seq2seq(**data):
    network = tiny_seq2seq.network("t5", dropout=0.1, initializer_factor=1.0)
    options = {"tokenizer": tiny_seq2seq.tokenizer("t5"), "generation": {"max_new_tokens": 2}}
    module = lit_modules.Seq2SeqModule(network, lr=1e-2, **options)
    return module, datamodules.Seq2SeqDataModule(**data)


def pixel_mae(**data):
    module = tiny_pixels.mae({"image_width": 256}, lr=1e-2)
    return module, datamodules.ScreenshotDataModule(**data)


def pixel_lm(**data):
    return tiny_pixels.lm(lr=1e-2), datamodules.ScreenshotDataModule(**data, drawn_tokens=9)


def pixel_classifier(**data):
    config = tiny_pixels.MAE | {"image_width": 256}
    module = lit_modules.PixelClassifierModule(config, lr=1e-2)
    return module, datamodules.ScreenshotDataModule(**data, classes=["thin", "wide"])


TASKS = {
    "qa": Task(tiny_qa.questions, question_answering),
    "text-classifier": Task(labelled_texts, text_classifier),
    "causal-lm": Task(causal_texts, causal_lm),
    "chat": Task(tiny_chat.conversations, chat),
    "seq2seq": Task(tiny_seq2seq.pairs, seq2seq),
    "pixel-mae": Task(tiny_pixels.texts, pixel_mae),
    "pixel-lm": Task(tiny_pixels.texts, pixel_lm),
    "pixel-classifier": Task(tiny_pixels.labelled, pixel_classifier),
}
