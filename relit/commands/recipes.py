"""`relit recipes`: list the shipped configs, notebooks and examples, or copy some out to edit."""

import argparse
import json
import os
import re
from importlib.resources import files
from pathlib import Path

from relit.commands.suggestions import did_you_mean
from relit.runtime.errors import RelitError

_PATTERNS = (
    *("configs/*.yaml", "configs/*.sbatch", "configs/overlays/*.yaml"),
    *("notebooks/*.ipynb", "examples/*.py"),
)
_SAMPLE = re.compile(r"configs/samples/([\w-]+\.\w+)")


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("relit recipes", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        help="what to copy, or overlays, notebooks or examples for all of those; "
        "with no name, everything is listed",
    )
    parser.add_argument("--to", type=Path, help="default: configs, notebooks or examples")
    options = parser.parse_args(argv)
    package = Path(str(files("relit")))
    paths = [path for pattern in _PATTERNS for path in sorted(package.glob(pattern))]
    shipped = {_name(path.relative_to(package).as_posix()): path for path in paths}
    if not options.names:
        for name, path in shipped.items():
            print(f"{name:30}{_summary(path)}")

    def copy_of(source: Path) -> tuple[Path, bytes]:
        folder, *rest = source.relative_to(package).parts
        content = source.read_bytes()
        if options.to and source.suffix == ".yaml":
            content = _with_samples_in(options.to, content.decode()).encode()
        return Path(options.to or folder, *rest), content

    # A refusal comes before any copy.
    sources = []
    for name in map(_name, options.names):
        if name in shipped and _differs(*copy_of(shipped[name])):
            raise RelitError(
                f"{copy_of(shipped[name])[0]} already exists, and differs from relit's; "
                "move it, or choose a folder with --to"
            )
        for source in _named(name, shipped):
            needed = _SAMPLE.findall(source.read_text(encoding="utf-8"))
            sources += [source, *(package / "configs/samples" / sample for sample in needed)]
    for source in dict.fromkeys(sources):
        _write(*copy_of(source))


def _name(path: str) -> str:
    name = path.removeprefix("configs/").rstrip("/")
    return name.removesuffix(".yaml").removesuffix(".ipynb").removesuffix(".py")


def _named(name: str, shipped: dict[str, Path]) -> list[Path]:
    if found := [path for key, path in shipped.items() if name in (key, key.partition("/")[0])]:
        return found
    known = [*shipped, *(key.partition("/")[0] for key in shipped)]
    raise RelitError(
        f"there is no recipe {name}{did_you_mean(name, known)}; relit recipes lists them"
    )


def _summary(path: Path) -> str:
    """A config's first comment, a notebook's title or an example's first sentence."""
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".py":
        return text.lstrip('"').partition(".")[0] + "."
    if path.suffix == ".ipynb":
        text = "".join(json.loads(text)["cells"][0]["source"])
    return next(line[2:] for line in text.splitlines() if line.startswith("# "))


def _with_samples_in(folder: Path, config: str) -> str:
    if folder == Path("configs"):
        return config
    # A JSON string is also YAML, whatever the folder's name holds.
    return _SAMPLE.sub(
        lambda found: json.dumps(str(folder / "samples" / found[1]), ensure_ascii=False), config
    )


def _differs(target: Path, content: bytes) -> bool:
    return os.path.lexists(target) and not (target.is_file() and target.read_bytes() == content)


def _write(target: Path, content: bytes) -> None:
    if os.path.lexists(target):
        print(f"{target} is {'yours, and was kept' if _differs(target, content) else 'up to date'}")
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("xb") as copy:
        copy.write(content)
    print(target)
