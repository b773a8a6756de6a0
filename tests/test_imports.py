"""Imports go one way: the command line, then three siblings, then the Lightning-free core."""

import ast
import subprocess
import sys

from tests.conftest import ROOT

SIBLINGS = ("lit_modules", "datamodules", "callbacks")
TOP = ("__init__.py", "__main__.py", "cli.py", "workflow", "strategies")


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            # A relative import that stays within its sibling package cannot offend.
            assert node.level < len(path.relative_to(ROOT).parts), f"{path} leaves its package"
            if not node.level:
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def offences(paths, banned):
    assert paths
    banned = (*banned, "relit.cli", "relit.workflow", "relit.fit", "torchvision")
    return [(p.name, name) for p in paths for name in imported(p) if name.startswith(banned)]


def test_the_siblings_do_not_import_each_other():
    for sibling in SIBLINGS:
        others = [f"relit.{other}" for other in SIBLINGS if other != sibling]
        assert offences(list((ROOT / sibling).rglob("*.py")), others) == []


def test_the_strategies_import_none_of_the_siblings():
    paths = list((ROOT / "relit/strategies").glob("*.py"))
    assert offences(paths, [f"relit.{sibling}" for sibling in SIBLINGS]) == []


def test_nothing_imports_a_sibling_by_its_folders_name():
    # That would work in a checkout, and fail once installed.
    paths = [path for folder in ("relit", *SIBLINGS) for path in (ROOT / folder).rglob("*.py")]
    roots = {name.partition(".")[0] for path in paths for name in imported(path)}
    assert not roots & {*SIBLINGS, "configs"}


def test_the_core_imports_neither_lightning_nor_the_siblings():
    top = [ROOT / "relit" / name for name in TOP]
    paths = (ROOT / "relit").rglob("*.py")
    core = [
        path for path in paths if {path, *path.parents}.isdisjoint(top) and path.resolve() == path
    ]
    assert offences(core, ["lightning", *(f"relit.{sibling}" for sibling in SIBLINGS)]) == []


def loaded_by(statement, *names):
    check = f"import sys; {statement}; print(*(name for name in {names} if name in sys.modules))"
    return subprocess.run(
        [sys.executable, "-c", check], capture_output=True, check=True
    ).stdout.split()


def test_the_command_holds_signals_before_torch_loads():
    assert loaded_by("import relit.__main__", "torch", "relit") == [b"relit"]
