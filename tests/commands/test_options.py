"""The parser's help, its suggestions and its overrides, and mistakes in a trainer's limits."""

import inspect
import json
import re
import sys
from argparse import ArgumentError

import pytest
from lightning import LightningDataModule
from lightning.pytorch.cli import LightningCLI

import relit
from relit import datamodules, lit_modules
from relit.cli import RelitCLI
from relit.commands.console import one_line
from relit.datamodules import BaseDataModule
from tests.conftest import ROOT
from tests.support import processes, tiny_qa
from tests.support.own_module import Noisy, Regressor
from tests.support.toy_module import quiet_trainer

TASKS = [
    (option, getattr(package, name))
    for option, package in (("model", lit_modules), ("data", datamodules))
    for name in package.__all__
    if name.endswith("Module") and not name.startswith(("Base", "Task"))
]


class OwnData(LightningDataModule):
    def __init__(self, val: str | None = None, val_fraction: float = 0.0):
        super().__init__()


class ParsingCLI(RelitCLI):
    def add_arguments_to_parser(self, parser):
        super().add_arguments_to_parser(parser)
        parser.add_argument("--notify", type=str, default="me", help="Who hears of the end.")

    def _set_seed(self):
        pass

    def instantiate_classes(self):
        pass

    def _run_subcommand(self, subcommand):
        pass


@pytest.fixture(autouse=True)
def plain_process(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["relit"])
    monkeypatch.setenv("COLUMNS", "80")


@pytest.fixture
def parse(tmp_path):
    def parsed(*overrides):
        arguments = ["fit", f"--config={ROOT}/configs/qa-demo.yaml"]
        for number, override in enumerate(overrides):
            if isinstance(override, dict):
                (tmp_path / f"{number}.yaml").write_text(json.dumps(override))
                override = f"--config={tmp_path}/{number}.yaml"
            arguments.append(override)
        return ParsingCLI(arguments).config.fit

    return parsed


def help_text(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        ParsingCLI(["fit", *arguments])
    assert stop.value.code == 0
    return capsys.readouterr().out


@pytest.mark.parametrize(("option", "kind"), TASKS)
def test_a_class_has_a_short_help_with_every_option(option, kind, capsys):
    text = help_text(capsys, f"--{option}.help", kind.__name__)
    assert len(text.splitlines()) < 80
    shown = re.findall(rf"^  --{option}\.(\w+)", text, re.MULTILINE)
    assert sorted(shown) == sorted(inspect.signature(kind).parameters)
    assert shown[:2] == (["pretrained", "lr"] if option == "model" else ["train", "val"])


def test_the_commands_help_names_the_tasks_and_a_subclasss_options(capsys):
    text = help_text(capsys, "--help")
    assert all(kind.__name__ in text for _, kind in TASKS)
    assert re.search(r"--notify=me +Who hears of the end\.", text)
    assert text.index("--trainer.max_epochs") < text.index("--trainer.num_nodes")


@pytest.mark.parametrize(
    ("mistake", "meant"),
    [
        ("--data.batchsize=1", "batch_size"),
        ("--model.batch_size=1", "data.batch_size"),
        ("--trainr.max_epochs=1", "trainer.max_epochs"),
        ("--lr=1", "model.lr"),
        ({"trainer": {"max_epoch": 1}}, "trainer.max_epochs"),
        ({"model": {"init_args": {"learning_rate": 1}}}, "lr"),
        ({"model": {"init_arg": {"lr": 1}}}, "init_args"),
        ("--data=QAData", "QADataModule"),
        ("--model=relit.lit_modules.QAModul", "QAModule"),
        ("--model.help=QAModul", "QAModule"),
        ("--model.optimizer=Adamw", "AdamW"),
        ({"trainer": {"strategy": {"class_path": "ShardedStrategi"}}}, "ShardedStrategy"),
        ("--trainer.logger=WandBLogger", "WandbLogger"),
        ("--trainer.callbacks.warmup_step=1", "warmup_steps"),
    ],
)
def test_a_mistyped_name_gets_the_nearest(mistake, meant, parse):
    with pytest.raises(ArgumentError) as refusal:
        parse(mistake)
    assert one_line(refusal.value).endswith(f"(did you mean {meant}?)")


def test_a_name_like_no_other_gets_no_guess(parse):
    with pytest.raises(ArgumentError) as refusal:
        parse("--zzz=1")
    assert one_line(refusal.value) == "there is no option zzz"


@pytest.mark.parametrize(
    ("overrides", "val", "fraction"),
    [
        (["--data.val=dev.json"], "dev.json", 0),
        ([{"data": {"init_args": {"val": {"a": "a.json"}}}}], {"a": "a.json"}, 0),
        (["--data.init_args.val=dev.json", "--data.val_fraction=0.5"], None, 0.5),
        (["--data.val.a=1.json", "--data.val.b=2.json"], {"a": "1.json", "b": "2.json"}, 0),
        (["--data.val={a: x, b: y}", "--data.val.b=z"], {"a": "x", "b": "z"}, 0),
        (["--data.val=x", "--data.val.a.b=y", "--data.val.a.c=z"], {"a": {"b": "y", "c": "z"}}, 0),
        (["--data.val=null"], None, 0.125),
        # The DataModule refuses a file that gives both.
        ([{"data": {"init_args": {"val": "dev.json", "val_fraction": 0.5}}}], "dev.json", 0.5),
    ],
)
def test_the_later_of_val_and_its_fraction_wins(overrides, val, fraction, parse):
    data = parse(*overrides).data.init_args
    assert (data.val, data.val_fraction) == (val, fraction)


class ExtendedCLI(ParsingCLI):
    @staticmethod
    def subcommands():
        return RelitCLI.subcommands() | {"print": set()}


class RebuiltCLI(ParsingCLI):
    def __init__(self, args):
        LightningCLI.__init__(self, args=args, trainer_defaults={"max_epochs": 7})


def test_subclasses_and_arguments_that_lightning_allows():
    model = f"{Regressor.__module__}.Regressor"
    assert ExtendedCLI(["print", f"--model={model}"]).subcommand == "print"
    assert RebuiltCLI(["fit", f"--model={model}"]).config.fit.trainer.max_epochs == 7
    assert ParsingCLI({"test": {"model": {"class_path": model}}}).subcommand == "test"
    cli = ExtendedCLI(["fit", f"--model={model}"])
    assert list(cli._subcommand_parsers) == ["fit"] and len(cli.subcommands()) == 5


def test_another_datamodule_may_take_both():
    options = ["--data.val_fraction=0.5", "--data.val=dev.json"]
    model = f"--model={Regressor.__module__}.Regressor"
    data = ParsingCLI(["fit", model, f"--data={__name__}.OwnData", *options]).config.fit.data
    assert (data.init_args.val, data.init_args.val_fraction) == ("dev.json", 0.5)


@pytest.mark.parametrize("kind", ["TextClassifierDataModule", "ScreenshotDataModule"])
@pytest.mark.parametrize("in_file", [True, False])
def test_quoted_labels_stay_text(kind, in_file, tmp_path):
    given = {"classes": ["no", "01", "null", "a: b", 0, 1.5, True]}
    if kind == "ScreenshotDataModule":
        given["label_words"] = {"01": "no", "no": 1}
    (tmp_path / "a.yaml").write_text(json.dumps({"data": {"class_path": kind, "init_args": given}}))
    flags = [f"--data={kind}", *(f"--data.{name}={json.dumps(given[name])}" for name in given)]
    options = [f"--config={tmp_path}/a.yaml"] if in_file else flags
    cli = ParsingCLI(["fit", f"--model={Regressor.__module__}.Regressor", *options])
    parsed = cli.config.fit.data.init_args
    assert repr({name: parsed[name] for name in given}) == repr(given)


def test_quoted_text_survives_free_form_mappings_and_the_saved_config(tmp_path):
    texts = ["###", "Q: A", "- ", "no", "01", "1e3", "1.5E3", "null", "é"]
    rendering = {f"key{n}": text for n, text in enumerate(texts[:3])} | {"list": texts}
    words = {f"label{n}": text for n, text in enumerate(texts)}
    given = {"classes": texts, "label_words": words, "rendering": rendering}
    data = {"class_path": "ScreenshotDataModule", "init_args": given}
    (tmp_path / "a.yaml").write_text(json.dumps({"data": data}))
    start = ["fit", f"--model={Regressor.__module__}.Regressor", f"--config={tmp_path}/a.yaml"]
    cli = ParsingCLI([*start, "--data.rendering.size=4", "--data.rendering.bold=true"])
    given["rendering"] |= {"size": 4, "bold": True}
    (tmp_path / "a.yaml").write_text(cli._parser("fit").dump(cli.config.fit), encoding="utf-8")
    for parsed in (cli.config.fit.data.init_args, ParsingCLI(start).config.fit.data.init_args):
        assert repr({name: parsed[name] for name in given}) == repr(given)


def test_a_quoted_number_among_a_librarys_arguments_is_a_number(tmp_path):
    given = {"rendering": {"size": "4", "rate": "1e-5", "bold": "false"}}
    data = {"class_path": "ScreenshotDataModule", "init_args": given}
    (tmp_path / "a.yaml").write_text(json.dumps({"data": data}))
    start = ["fit", f"--model={Regressor.__module__}.Regressor", f"--config={tmp_path}/a.yaml"]
    parsed = ParsingCLI(start).config.fit.data.init_args.rendering
    assert repr(parsed) == repr({"size": 4, "rate": 1e-5, "bold": False})


def fit(folder, **limits):
    trainer = quiet_trainer(default_root_dir=folder, **limits)
    return relit.fit(trainer, Regressor(), BaseDataModule(Noisy(7), Noisy(3), batch_size=2))


def test_a_long_interval_is_refused_and_the_folder_stays_usable(tmp_path, caplog):
    with pytest.raises(relit.RelitError, match="interval is 5, but an epoch has only 4 batches"):
        fit(tmp_path, max_epochs=1, val_check_interval=5)
    assert fit(tmp_path, max_steps=4, val_check_interval=4)["train_steps"] == 4
    assert "max_epochs" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("command", ["fit", "check"])
def test_mistakes_in_the_limits_get_a_line_each(command, tmp_path):
    config = tiny_qa.write_config(tmp_path, trainer={"max_epochs": None, "val_check_interval": 6})
    output = processes.relit(command, *config, code=1)
    (warning,) = (line for line in output.splitlines() if "max_epochs" in line)
    assert warning.startswith("relit: warning: trainer.max_epochs is not set")
    assert re.search(r"^relit: error: .*is 6, but an epoch has only 5 .*\n\Z", output, re.MULTILINE)
    assert "Traceback" not in output
