"""`relit recipes` copies what a recipe needs, and never replaces the user's files."""

from pathlib import Path

import pytest
import yaml

from relit import RelitError
from relit.commands import recipes
from tests.conftest import ROOT


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def files(folder="."):
    return sorted(path.as_posix() for path in Path(folder).rglob("*") if path.is_file())


def test_everything_listed_can_be_copied_by_its_name(capsys):
    recipes.main([])
    rows = [line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines()]
    assert files() == []
    recipes.main([name for name, _summary in rows])
    shipped = [
        path.relative_to(ROOT).as_posix()
        for folder in ("configs", "examples", "notebooks")
        for path in (ROOT / folder).rglob("*.*")
        if not path.name.startswith("__") and path.suffix != ".pyc"
    ]
    assert files() == sorted(shipped)


@pytest.mark.parametrize("folder", ["configs", "my recipes: 1"])
@pytest.mark.parametrize("name", ["qa-demo", "classifier-demo"])
def test_a_copy_finds_its_sample(name, folder):
    recipes.main([name, "--to", folder])
    data = yaml.safe_load(Path(folder, f"{name}.yaml").read_text())["data"]["init_args"]
    samples = [data[split] for split in ("train", "test") if split in data]
    assert files() == sorted([f"{folder}/{name}.yaml", *samples])
    recipes.main([name, "--to", folder])  # An unchanged copy is no obstacle.


def test_an_edited_file_is_kept(capsys):
    recipes.main(["qa", "examples"])
    for name in files():
        Path(name).write_text("mine")
    with pytest.raises(RelitError, match=r"configs/qa\.yaml already exists"):
        recipes.main(["chat", "qa"])
    recipes.main(["examples"])
    assert "examples/ner.py is yours, and was kept" in capsys.readouterr().out
    assert {Path(name).read_text() for name in files()} == {"mine"}


def test_a_mistyped_name_gets_the_nearest():
    with pytest.raises(RelitError, match=r"no recipe notebook \(did you mean notebooks\?\)"):
        recipes.main(["qa", "notebook"])
    assert files() == []
