"""A named set gets the scores and files that it would get alone, whatever the module."""

import json
from pathlib import Path

import pytest
import torch
from lightning import Callback, LightningModule
from lightning.pytorch.callbacks import EarlyStopping

import relit
from relit.callbacks import ImageLogger, LRSchedule
from relit.datamodules import (
    BaseDataModule,
    CausalLMDataModule,
    ChatDataModule,
    QADataModule,
    ScreenshotDataModule,
    Seq2SeqDataModule,
    TextClassifierDataModule,
)
from relit.lit_modules import QAModule, Seq2SeqModule, TextClassifierModule
from relit.metrics import ExactMatch
from relit.runtime.errors import RelitError
from tests.support import (
    tiny_causal,
    tiny_chat,
    tiny_classifier,
    tiny_pixels,
    tiny_qa,
    tiny_seq2seq,
)
from tests.support.resuming import TIMINGS
from tests.support.toy_module import quiet_trainer


def questions(folder):
    module = QAModule(tiny_qa.save_model(folder / "bert"))
    return module, QADataModule, tiny_qa.questions, tiny_qa.WINDOWS


def pairs(folder):
    network, tokenizer = tiny_seq2seq.network("t5"), tiny_seq2seq.tokenizer("t5")
    module = Seq2SeqModule(network, tokenizer=tokenizer, generation={"max_new_tokens": 3})
    return module, Seq2SeqDataModule, tiny_seq2seq.pairs, {}


def labels(folder):
    module = TextClassifierModule(
        tiny_classifier.network(num_labels=3), tokenizer=tiny_qa.tokenizer()
    )
    options = {"classes": ["cold", "mild", "warm"]}
    return module, TextClassifierDataModule, tiny_classifier.texts, options


def prompts(folder):
    module = tiny_causal.module(generation={"max_new_tokens": 2})
    return module, CausalLMDataModule, tiny_pixels.texts, {"prompt_length": 1}


def chats(folder):
    module = tiny_chat.module(
        generation={"max_new_tokens": 2}, continuation_metrics={"exact": ExactMatch()}
    )
    return module, ChatDataModule, tiny_chat.conversations, {}


def screenshots(folder):
    return tiny_pixels.mae(), ScreenshotDataModule, tiny_pixels.texts, {}


def scored(folder, module, data):
    scores = quiet_trainer(ImageLogger(2), default_root_dir=folder).test(
        module, data, verbose=False
    )
    files = (path for path in folder.glob("*/**/*") if path.is_file())
    untimed = {name: value for name, value in scores[0].items() if not name.endswith(TIMINGS)}
    return untimed, {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


@pytest.mark.parametrize(
    ("task", "streaming"),
    [
        (questions, True),
        *((task, False) for task in (questions, pairs, labels, prompts, chats, screenshots)),
    ],
)
def test_each_set_gets_the_scores_and_files_that_it_gets_alone(task, streaming, tmp_path):
    module, kind, records, options = task(tmp_path)
    options = options | {"batch_size": 2, "streaming": streaming}
    sets = {
        name: tiny_qa.write_jsonl(tmp_path / f"{name}.jsonl", records(size, seed=size))
        for name, size in (("web", 5), ("news", 2))
    }
    scores, files = {}, {}
    for name, source in sets.items():
        own_scores, own_files = scored(tmp_path / name, module, kind(test=source, **options))
        assert "test_loss" in own_scores and own_files
        scores |= {key.replace("test_", f"test_{name}_"): one for key, one in own_scores.items()}
        for path, content in own_files.items():
            files[path.replace("test/", f"test/{name}/").replace("test_", f"test_{name}_")] = (
                content
            )
    assert scored(tmp_path / "both", module, kind(test=sets, **options)) == (scores, files)


class Mean(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch, batch_idx):
        return self.weight * batch.mean()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("mean", batch.mean())

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit_means(folder, *callbacks, **sets):
    sets = {"val": {"low": [1.0, 3.0], "high": [7.0]}, "test": {"only": [5.0]}} | sets
    trainer = quiet_trainer(*callbacks, default_root_dir=folder, max_epochs=1)
    return relit.fit(trainer, Mean(), BaseDataModule([1.0, 2.0], **sets))


def test_a_users_own_module_has_its_results_named_by_set(tmp_path):
    results = fit_means(tmp_path)
    scores = {name: value for name, value in results.items() if not name.startswith("train")}
    assert scores == {"eval_low_mean": 2, "eval_high_mean": 7, "test_only_mean": 5}
    assert fit_means(tmp_path) == json.loads(Path(tmp_path, "all_results.json").read_text())
    with pytest.raises(RelitError, match=r"data\.test had only and now has only, more"):
        fit_means(tmp_path, test={"only": [5.0], "more": [6.0]})


class OneLoader(Callback):
    def on_test_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        pass


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (EarlyStopping("eval_loss"), "as in eval_low_loss or eval_high_loss"),
        (LRSchedule("reduce_lr_on_plateau"), "LRSchedule monitors eval_loss"),
        (OneLoader(), "OneLoader.on_test_batch_end is told which one"),
    ],
)
def test_what_would_fail_later_is_refused_before_training(callback, message, tmp_path):
    with pytest.raises(RelitError, match=message):
        fit_means(tmp_path, callback, test={"a": [1.0], "b": [2.0]})
    assert not list(tmp_path.glob("checkpoints/*"))


def test_a_step_that_drops_the_loaders_index_cannot_mix_the_sets(tmp_path):
    class Forgetful(QAModule):
        def test_step(self, batch, batch_idx, dataloader_idx=0):
            super().test_step(batch, batch_idx)

    sets = {"a": tiny_qa.questions(1), "b": tiny_qa.questions(1, seed=1)}
    module = Forgetful(tiny_qa.save_model(tmp_path / "bert"))
    with pytest.raises(RelitError, match="Forgetful would mix the sets a, b"):
        scored(tmp_path, module, QADataModule(test=sets, **tiny_qa.WINDOWS))
