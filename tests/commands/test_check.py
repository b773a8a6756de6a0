"""`relit check`: its report, its agreement with `fit`, and that it leaves the run alone."""

import json
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import datasets
import pytest
import yaml
from lightning import LightningDataModule
from torch.utils.data import DataLoader

from relit import RelitError
from relit.cli import RelitCLI
from relit.datamodules import BaseDataModule, TaskDataModule
from relit.lit_modules import BaseModule, Term
from relit.run.directory import RunDirectory
from relit.workflow.check import command
from tests.conftest import ROOT
from tests.support import processes, tiny_classifier, tiny_lora, tiny_qa, tiny_seq2seq
from tests.support.own_module import Noisy
from tests.support.small_recipes import RECIPES, small_recipe
from tests.support.tiny_qa import questions, write_jsonl

pytestmark = pytest.mark.filterwarnings("ignore:LightningCLI's args parameter")


@pytest.fixture(autouse=True)
def own_environment(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", os.environ | {"RELIT_CACHE": str(tmp_path / "cache")})


@pytest.fixture
def check(capsys):
    """The report, and the refusal if there is one."""

    def run(*arguments):
        capsys.readouterr()
        try:
            command.main(list(map(str, arguments)))
        except RelitError as error:
            return capsys.readouterr().out, str(error)
        return capsys.readouterr().out, None

    return run


def fit(*arguments):
    RelitCLI(["fit", *map(str, arguments)])


def config_of(folder, model, data, **trainer):
    parts = {"model": model, "data": data}
    config = {name: {"class_path": kind, "init_args": args} for name, (kind, args) in parts.items()}
    config["trainer"] = {"default_root_dir": str(folder / "run"), "max_epochs": 1} | trainer
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return "--config", folder / "config.yaml"


def files_of(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def test_the_report_on_questions_and_the_cache_that_fit_then_uses(check, tmp_path):
    config = tiny_qa.write_config(tmp_path, trainer={"accumulate_grad_batches": 2})
    train = questions(18)
    # The answer ends inside a token.
    train[0] |= {"context": "river", "answers": {"text": ["riv"], "answer_start": [0]}}
    same_context = train[2] | {"question": "salt?"}
    write_jsonl(tmp_path / "train.jsonl", train)
    write_jsonl(tmp_path / "val.jsonl", [train[1] | {"id": "new"}, same_context, *questions(2, 1)])
    report, refusal = check(*config)
    assert refusal is None and report.endswith("ready to fit\n")
    on_train, on_val, on_test = report.split("\n\n")[1:4]
    lengths = sorted(len(one["context"].split()) + 6 for one in train)
    assert f"tokens: least {lengths[0]}, median {lengths[8]}, 95% up to {lengths[-1]}" in on_train
    assert "records: 18; bad: 0" in on_train and "exactly: 94.4% (17 of 18)" in on_train
    assert "also in the training data: 1; with a context that is in it: 2" in on_val
    assert "also in the training data: 0\n" in on_test
    assert f"window: [CLS] {train[1]['question']} [SEP] {train[1]['context']} [SEP]" in on_val
    assert "steps: 6 in all, 3 an epoch, with a global batch of 8 on 1 device" in report
    assert not (tmp_path / "run").exists()

    cached = files_of(tmp_path / "cache")
    fit(*config)
    assert files_of(tmp_path / "cache") == cached
    assert json.loads((tmp_path / "run/all_results.json").read_text())["train_steps"] == 6
    trained = files_of(tmp_path / "run")
    assert "run is finished" in check(*config)[0]
    longer = *config, "--trainer.max_epochs=3"
    on_gpus = "--trainer.accelerator=gpu", "--trainer.devices=2", "--trainer.strategy=ddp"
    report, refusal = check(*longer, *on_gpus, "--trainer.accumulate_grad_batches=1")
    assert refusal is None and "9 in all" in report and "would resume at step 6" in report
    assert "global batch was 8 and is now 16" in check(*longer, *on_gpus)[1]
    assert "lr was 0.01" in check(*longer, "--model.lr=0.5")[1]
    assert check(*longer, "--model.lr=0.5", "--start_over")[1] is None
    assert files_of(tmp_path / "run") == trained


@pytest.mark.parametrize("streaming", [False, True])
def test_every_bad_record_of_every_split_is_listed(check, tmp_path, streaming):
    config = tiny_qa.write_config(tmp_path, data={"streaming": streaming})
    train = questions(18)
    train[3]["question"], train[9]["question"] = " ", "red " * 30
    with Path(write_jsonl(tmp_path / "train.jsonl", train)).open("a") as file:
        file.write("{cut\n")
    write_jsonl(tmp_path / "test.jsonl", [*questions(3), {"question": "red?"}])
    report, refusal = check(*config)
    listed = re.findall(r"bad record: .*/(\w+)\.jsonl, line (\d+)", report)
    assert sorted(listed) == [("test", "4"), ("train", "10"), ("train", "19"), ("train", "4")]
    assert "3 bad record" in refusal and "bad_records: skip" in refusal and "steps:" in report
    report, refusal = check(*config, "--data.bad_records=skip")
    assert refusal is None and report.count("bad record:") == 4
    write_jsonl(tmp_path / "test.jsonl", [*questions(1), {}, {}])
    assert "mostly bad" in check(*config, "--data.bad_records=skip")[1]


@pytest.mark.parametrize(
    "options",
    [
        ["--data.val=missing.jsonl"],
        ["--data.train=null"],
        ["--data.max_length=500"],
        ["--load_best=true"],
        ["--trainer.max_epochs=0"],
        ["--trainer.callbacks+=MinLRCosine", "--trainer.callbacks.min_lr=1"],
        ["--trainer.callbacks+=ModelCheckpoint", "--trainer.callbacks.monitor=eval_f1"],
        [],
    ],
    ids=str,
)
def test_it_refuses_what_fit_refuses(check, tmp_path, options):
    config = tiny_qa.write_config(tmp_path)
    if not options:
        (tmp_path / "run/model").mkdir(parents=True)
        (tmp_path / "run/model/notes.txt").write_text("mine")
    elif "ModelCheckpoint" in options[0]:
        options = [*options, "--trainer.callbacks.mode=min"]
    refusal = check(*config, *options, "--examples=0")[1]
    with pytest.raises(RelitError) as error:
        fit(*config, *options)
    assert str(error.value).split(";")[-1] in refusal


@pytest.mark.parametrize("option", ["strategy=dpp", "accelerator=gup", "devices=0"])
def test_hardware_that_no_machine_has_is_refused(check, tmp_path, option):
    assert option.split("=")[0] in check(*tiny_qa.write_config(tmp_path), f"--trainer.{option}")[1]


def test_a_folder_that_cannot_be_made_or_is_in_use_is_refused(check, tmp_path, monkeypatch):
    config = tiny_qa.write_config(tmp_path)
    beneath_a_file = f"--trainer.default_root_dir={tmp_path}/val.jsonl/run"
    assert "val.jsonl is not a writable folder" in check(*config, beneath_a_file)[1]
    monkeypatch.setattr(RunDirectory, "owner", lambda run: "SLURM job 7")
    assert "in use by a live job (SLURM job 7)" in check(*config)[1]


@pytest.mark.slow
def test_it_refuses_the_starts_and_resumes_that_fit_refuses(check, tmp_path):
    texts = write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in tiny_lora.TEXTS])
    model = {"pretrained": tiny_lora.save_base(tmp_path / "base"), "lora": tiny_lora.LORA}
    config = config_of(
        tmp_path, ("CausalLMModule", model), ("CausalLMDataModule", {"train": texts})
    )
    fit(*config)
    (own,) = (tmp_path / "run/checkpoints").glob("*.ckpt")
    copy = shutil.copy(own, tmp_path)
    config = *config, "--trainer.max_epochs=2"
    elsewhere = f"--trainer.default_root_dir={tmp_path / 'new'}", f"--ckpt_path={copy}"
    assert "would resume at step 1" in check(*config, *elsewhere)[0]

    def both_refuse(cause, *options):
        assert cause in check(*config, *options)[1]
        with pytest.raises(RelitError, match=cause):
            fit(*config, *options)

    both_refuse("lr was", *elsewhere, "--model.lr=0.5")
    both_refuse("resumes from its own", f"--ckpt_path={copy}")
    both_refuse("would move ckpt_path", f"--ckpt_path={own}", "--start_over")
    tiny_lora.save_base(tmp_path / "base", seed=8)
    both_refuse("another base")


def test_a_stream_is_sampled_unless_all_is_asked_for(check, tmp_path):
    tiny_seq2seq.network("t5").save_pretrained(tmp_path / "t5")
    tiny_seq2seq.tokenizer("t5").save_pretrained(tmp_path / "t5")
    pairs = tiny_seq2seq.pairs(300)
    pairs[::10] = [{"source": "red"}] * 30
    data = {"train": write_jsonl(tmp_path / "a.jsonl", pairs), "max_source_length": 6}
    data |= {"streaming": True, "bad_records": "skip"}
    model = "Seq2SeqModule", {"pretrained": str(tmp_path / "t5")}
    config = config_of(tmp_path, model, ("Seq2SeqDataModule", data))
    sampled, whole = check(*config, "--sample=40")[0], check(*config, "--sample=40", "--all")[0]
    assert "records: 300; a sample of 40 was read" in sampled and sampled.count("bad record:") < 15
    cut = sum(len(pair["source"].split()) > 5 for pair in pairs)
    assert "records: 300; bad: 30" in whole and f"cut to max_source_length 6: {cut}\n" in whole


def test_each_source_of_a_mixture_is_judged_by_itself(check, tmp_path):
    good, bad = {"text": "red red"}, {"txt": 1}
    write_jsonl(tmp_path / "a.jsonl", [good] * 100)
    data = {"train": str(tmp_path), "mixture": {"a.jsonl": 3, "b.jsonl": 1}, "epoch_size": 100}
    data |= {"streaming": True, "bad_records": "skip"}
    model = "CausalLMModule", {"pretrained": tiny_lora.save_base(tmp_path / "base")}
    config = config_of(tmp_path, model, ("CausalLMDataModule", data))
    write_jsonl(tmp_path / "b.jsonl", [good] * 8 + [bad] * 2)
    assert check(*config)[1] is None
    write_jsonl(tmp_path / "b.jsonl", [good] * 2 + [bad] * 8)
    assert "the source 'b.jsonl'" in check(*config)[1]


def test_classes_are_counted(check, tmp_path):
    records = [{"text": f"red {n}", "label": "yes" if n % 4 else "no"} for n in range(20)]
    pretrained = tiny_classifier.save(tmp_path / "bert", tiny_classifier.network())
    data = "TextClassifierDataModule", {"train": write_jsonl(tmp_path / "a.jsonl", records)}
    model = "TextClassifierModule", {"pretrained": pretrained}
    assert "label: 'yes' 15 (75.0%), 'no' 5 (25.0%)" in check(*config_of(tmp_path, model, data))[0]
    named = datasets.Dataset.from_list(records).class_encode_column("label")
    named.to_parquet(tmp_path / "a.parquet")
    config = config_of(tmp_path, model, (data[0], {"train": str(tmp_path / "a.parquet")}))
    assert "label: 'yes' 15 (75.0%), 'no' 5 (25.0%)" in check(*config)[0]


def test_parameters_are_counted_with_the_head_that_the_data_needs(check, tmp_path):
    model = {"pretrained": tiny_classifier.save(tmp_path / "bert", tiny_classifier.network())}
    data = {"train": write_jsonl(tmp_path / "a.jsonl", tiny_classifier.texts(9))}
    parts = ("TextClassifierModule", model), ("TextClassifierDataModule", data)
    total = tiny_classifier.network(num_labels=3).num_parameters()
    assert f"parameters: {total:,}\n" in check(*config_of(tmp_path, *parts))[0]


@pytest.mark.slow
def test_text_that_does_not_fit_its_picture_is_reported(check, tmp_path):
    texts = [{"text": "Rain " * 200, "label": "a"}, {"text": "Sun", "label": "b"}]
    data = "ScreenshotDataModule", {"train": write_jsonl(tmp_path / "a.jsonl", texts)}
    demo = yaml.safe_load((ROOT / "configs/pixel-demo.yaml").read_text())["model"]["init_args"]
    model = "PixelClassifierModule", {"pretrained": demo["pretrained"]}
    report, refusal = check(*config_of(tmp_path, model, data))
    assert refusal is None and "of 2 examples drawn, texts that did not fit the image" in report
    assert Path(re.search("drawn in (.*)", report)[1]).read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_passes(check, tmp_path, name):
    config = small_recipe(name, tmp_path)
    report, refusal = check("--config", config, f"--trainer.default_root_dir={tmp_path / 'run'}")
    assert refusal is None and "would refuse" not in report
    assert report.count("; bad: 0") == len(re.findall("example 1|are drawn in", report)) == 4


@dataclass(kw_only=True, eq=False)
class Words(TaskDataModule):
    miscount: int = 0
    record_fields = ("words", "tags")
    label_fields = ("tags",)

    def encode_records(self, records, split, notes):
        for record in records:
            ids = self.active_tokenizer.convert_tokens_to_ids(record["words"])
            yield {"input_ids": ids, "labels": [tag == "X" for tag in record["tags"]]}

    def count_targets(self, batch):
        return {"loss": sum(batch["lengths"]) + self.miscount}


class Summer(BaseModule):
    def __init__(self, pretrained: str):
        super().__init__()
        self.load_network(pretrained, tiny_classifier.AutoModelForSequenceClassification)

    def loss_terms(self, batch):
        return {"loss": Term(self.model(batch["input_ids"]).logits.sum(), sum(batch["lengths"]))}


def test_a_task_of_the_users_own(check, tmp_path):
    records = [{"words": ["red", "stone", "salt"], "tags": ["O", "X", "O"]}] * 4
    model = f"{__name__}.Summer", {"pretrained": tiny_qa.save_model(tmp_path / "bert")}
    data = f"{__name__}.Words", {"train": write_jsonl(tmp_path / "a.jsonl", records)}
    config = config_of(tmp_path, model, data)
    report, refusal = check(*config)
    assert refusal is None and "tags: 'O' 8 (66.7%), 'X' 4 (33.3%)" in report
    assert "tokens: least 3" in report and "input_ids: red stone salt" in report
    assert "count_targets" in check(*config, "--data.miscount=1")[1]
    write_jsonl(tmp_path / "a.jsonl", [*records, {"words": "red", "tags": ["O"]}, *records])
    assert "a.jsonl, line 5: the values of 'words'" in check(*config)[1]


class Resumable(BaseDataModule):
    def __init__(self):
        super().__init__(train=Noisy(10), val=Noisy(4), batch_size=2)


class Plain(LightningDataModule):
    def train_dataloader(self):
        return DataLoader(Noisy(10), batch_size=2)

    def val_dataloader(self):
        return DataLoader(Noisy(4), batch_size=2)


@pytest.mark.parametrize("kind", ["Resumable", "Plain"])
def test_a_module_and_data_that_know_nothing_of_tasks(check, tmp_path, kind):
    model = "tests.support.own_module.Regressor", {}
    config = config_of(tmp_path, model, (f"{__name__}.{kind}", {}), devices=2, max_epochs=4)
    report, refusal = check(*config)
    assert refusal is None and report.count("first batch: [") == 2
    assert "steps: 12 in all, 3 an epoch, with a global batch of 4 on 2 device" in report


@pytest.mark.slow
def test_the_command_on_a_login_node(tmp_path):
    run = str(tmp_path / "run-${SLURM_ARRAY_TASK_ID}")
    config = tiny_qa.write_config(tmp_path, trainer={"default_root_dir": run, "accelerator": "gpu"})
    output = processes.relit("check", *config)
    assert "$SLURM_ARRAY_TASK_ID is not set here" in output and "ready to fit" in output
    assert "warning" not in output.lower() and not list(tmp_path.glob("run*"))
    output = processes.relit("check", *config, "--data.val=missing.jsonl", code=1)
    assert "relit: error: fit would refuse: missing.jsonl" in output and "Traceback" not in output
