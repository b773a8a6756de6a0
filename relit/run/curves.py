"""curves.png: the loss, the rate and the scores of metrics.csv."""

from pathlib import Path

from relit.run.history import read_series
from relit.runtime import atomic
from relit.runtime.log import warning_on_failure

_NOT_DRAWN = ("step", "epoch", "runtime", "per_second", "peak_memory_gib", "peak_flops_percent")


def _panel(name: str) -> str:
    if "loss" in name:
        return "loss"
    if name == "lr" or name.startswith("lr-"):
        return "learning rate"
    return "perplexity" if "perplexity" in name else "scores"


@warning_on_failure("curves.png was not drawn")
def draw_curves(metrics: Path, picture: Path) -> None:
    series = read_series(metrics)
    panels: dict[str, list[str]] = {}
    for name in series:
        has_smoother_twin = f"{name}_aggr" in series
        if not (name.endswith(_NOT_DRAWN) or name.startswith("grad_norm_") or has_smoother_twin):
            panels.setdefault(_panel(name), []).append(name)
    if panels:
        _draw(panels, series, picture)


def _draw(
    panels: dict[str, list[str]], series: dict[str, list[tuple[int, float]]], picture: Path
) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.5 * len(panels), 3.5), layout="constrained")
    all_axes = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (title, names) in zip(all_axes, panels.items(), strict=True):
        for name in names:
            points = series[name]
            axes.plot(*zip(*points, strict=True), "." * (len(points) < 50) + "-", label=name)
        axes.set(title=title, xlabel="step")
        axes.legend(fontsize="small")
    with atomic.replacing(picture) as partial:
        figure.savefig(partial, format="png", dpi=100)
