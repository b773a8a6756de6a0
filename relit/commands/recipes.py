"""`relit recipes`: list the shipped configs, or copy some out to edit."""

import argparse
import shutil
from importlib.resources import files
from pathlib import Path

from relit.runtime.errors import RelitError


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("relit recipes", description=__doc__)
    parser.add_argument("names", nargs="*", help="recipes to copy; with none, all are listed")
    parser.add_argument("--to", type=Path, default=Path("configs"), help="default: configs")
    options = parser.parse_args(argv)
    shipped = Path(str(files("relit.configs")))
    paths = sorted(p for p in shipped.rglob("*") if p.suffix in (".yaml", ".sbatch"))
    recipes = {path.relative_to(shipped).as_posix().removesuffix(".yaml"): path for path in paths}
    if not options.names:
        for name, path in recipes.items():
            lines = path.read_text(encoding="utf-8").splitlines()
            print(f"{name:24}{next(line[2:] for line in lines if line.startswith('# '))}")
    for name in options.names:
        recipe = recipes.get(name.removesuffix(".yaml"))
        if recipe is None:
            raise RelitError(f"there is no recipe {name}; choose from {', '.join(recipes)}")
        target = options.to / recipe.relative_to(shipped)
        if target.exists():
            raise RelitError(f"{target} already exists")
        text = recipe.read_text(encoding="utf-8")
        needed = [p for p in shipped.glob("samples/*") if f"samples/{p.name}" in text]
        for source in (recipe, *needed):
            copy = options.to / source.relative_to(shipped)
            if not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                print(shutil.copyfile(source, copy))
