"""Pictures of metrics.csv: one run's curves.png, or several runs overlaid. It needs no torch."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from relit.run.history import read_series
from relit.runtime import atomic
from relit.runtime.errors import RelitError
from relit.runtime.log import warning_on_failure
from relit.tasks.named_sets import set_names

_NOT_DRAWN = re.compile(
    r"step|epoch|grad_norm_.*|.*(runtime|per_second|peak_memory_gib|peak_flops_percent)"
)
# Besides relit's own names, it reads the usual ones of Lightning modules, such as val/loss_epoch.
_COLUMN = re.compile(
    r"(?:(?P<stage>train|training|eval|val|valid|validation)[_/])?(?P<quantity>.+?)"
    r"(?:_aggr|_step|_epoch)?(?:/dataloader_idx_(?P<loader>\d+))?",
    re.DOTALL,
)
_TRAINING = "training"
_DASHES = ("-", "--", "-.", (0, (3, 1, 1, 1, 1, 1)))
_MOST_COLUMNS = 3


@dataclass(frozen=True)
class _Curve:
    """`values` has each step's value in every run that reached it."""

    label: str
    values: Mapping[int, list[float]]
    colour: str = "C0"
    dashes: object = "-"


@warning_on_failure("curves.png was not drawn", unless_full=True)
def draw_curves(metrics: Path, picture: Path) -> None:
    """A panel for each loss and score, in which training and each validation set have a colour."""
    panels: dict[str, list[_Curve]] = defaultdict(list)
    colours = {_TRAINING: "C0"}
    for (quantity, stage), values in _read([metrics]).items():
        colour = colours.setdefault(stage, f"C{len(colours)}")
        panels[quantity].append(_Curve(stage, values, colour))
    if panels:
        _draw(panels, picture)


def draw_overlaid(groups: Mapping[str, Sequence[Path]], picture: Path) -> None:
    """A colour for each group of runs: their mean, in a band from their least to their most.

    Training and each validation set get panels of their own, as colours now tell the groups apart.

    Args:
        groups: For each label, the metrics.csv of its runs, such as one setting's seeds.
        picture: The PNG file to write.

    Raises:
        RelitError: If none of the runs has logged anything.
    """
    panels: dict[str, list[_Curve]] = defaultdict(list)
    for number, (label, files) in enumerate(groups.items()):
        # Matplotlib has ten colours.
        style = _Curve(label, {}, f"C{number}", _DASHES[number // 10 % len(_DASHES)])
        for (quantity, stage), values in _read(files).items():
            panels[f"{quantity}, {stage}"].append(replace(style, values=values))
    if not panels:
        raise RelitError(f"{picture} was not drawn, as the runs have logged no metrics")
    _draw(panels, picture)


def _read(files: Sequence[Path]) -> dict[tuple[str, str], dict[int, list[float]]]:
    """The runs' values at each step, by quantity and stage, as in ("loss", "validation")."""
    curves: dict[tuple[str, str], dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for series in map(read_series, files):
        sets = set_names(series)
        for name, points in series.items():
            has_twin = f"{name}_aggr" in series or (
                name.endswith("_epoch") and f"{name.removesuffix('_epoch')}_step" in series
            )
            if name and not (has_twin or _NOT_DRAWN.fullmatch(name)):
                for step, value in points:
                    curves[_quantity_and_stage(name, sets)][step].append(value)
    return curves


def _quantity_and_stage(column: str, sets: list[str]) -> tuple[str, str]:
    parts = _COLUMN.fullmatch(column)
    assert parts is not None
    quantity = parts["quantity"]
    if (parts["stage"] or _TRAINING).startswith("train"):
        return "learning rate" if quantity == "lr" else quantity, _TRAINING
    if name := next((name for name in sets if quantity.startswith(f"{name}_")), None):
        return quantity.removeprefix(f"{name}_"), f"validation: {name}"
    return quantity, "validation" + (f": {parts['loader']}" if parts["loader"] else "")


def _draw(panels: Mapping[str, list[_Curve]], picture: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    titles = sorted(panels, key=lambda title: ("loss" not in title, "learning rate" in title))
    columns = 2 if len(titles) == 4 else min(len(titles), _MOST_COLUMNS)
    rows = math.ceil(len(titles) / columns)
    # Labels hold users' text, in which a dollar sign is no formula.
    with rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(4.5 * columns, 3.2 * rows), layout="constrained")
        lines = {}
        for number, title in enumerate(titles, 1):
            axes = figure.add_subplot(rows, columns, number, title=title, xlabel="step")
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
            axes.grid(alpha=0.3)
            for curve in panels[title]:
                steps, values = zip(*sorted(curve.values.items()), strict=True)
                marker = "." if len(steps) < 50 else ""
                means = [fmean(v) if all(map(math.isfinite, v)) else math.nan for v in values]
                (lines[curve.label],) = axes.plot(
                    steps, means, color=curve.colour, linestyle=curve.dashes, marker=marker
                )
                if any(len(at_step) > 1 for at_step in values):
                    least, most = list(map(min, values)), list(map(max, values))
                    axes.fill_between(steps, least, most, color=curve.colour, alpha=0.15, lw=0)
        # A character of the legend is about 0.08 inches wide, and a row 0.25 inches high.
        across = max(1, int(figure.get_figwidth() / (0.08 * max(map(len, lines)) + 0.8)))
        figure.set_figheight(figure.get_figheight() + 0.25 * math.ceil(len(lines) / across))
        figure.legend(lines.values(), lines, loc="outside upper center", ncols=across)
        with atomic.replacing(picture) as partial:
            figure.savefig(partial, format="png", dpi=100, bbox_inches="tight")
