"""Which curves share a panel, in one run's picture and in overlaid runs."""

import pytest
from matplotlib.figure import Figure

from relit.run.curves import draw_curves, draw_overlaid
from relit.runtime.errors import RelitError
from tests.support.curves import DRAWN


@pytest.fixture
def drawn(monkeypatch):
    """What was really saved: each panel's values, by the label that the legend gives a colour."""
    monkeypatch.setenv(*next(iter(DRAWN.items())))
    panels, save = {}, Figure.savefig

    def look(figure, *arguments, **options):
        (legend,) = figure.legends
        keys = zip(legend.get_lines(), legend.get_texts(), strict=True)
        labels = {line.get_color(): text.get_text() for line, text in keys}
        for axes in figure.axes:
            lines = {labels[line.get_color()]: list(line.get_ydata()) for line in axes.lines}
            panels[axes.get_title()] = lines
        save(figure, *arguments, **options)

    monkeypatch.setattr(Figure, "savefig", look)
    return panels


def history(path, **columns):
    rows = [["step", *columns], *zip(range(1, 3), *columns.values(), strict=True)]
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    return path


def test_each_loss_has_a_panel_for_training_and_every_named_set(tmp_path, drawn):
    columns = {"loss": [9, 9], "loss_aggr": [4, 3], "mae_loss_aggr": [2, 1], "lr": [1, 0]}
    for name, value in (("a", 5), ("b_c", 7)):
        for metric, more in (("loss", 0), ("mae_loss", 1), ("runtime", 2)):
            columns[f"eval_{name}_{metric}"] = ["", value + more]
    draw_curves(history(tmp_path / "metrics.csv", **columns), tmp_path / "curves.png")
    assert drawn == {
        "loss": {"training": [4, 3], "validation: a": [5], "validation: b_c": [7]},
        "mae_loss": {"training": [2, 1], "validation: a": [6], "validation: b_c": [8]},
        "learning rate": {"training": [1, 0]},
    }


def test_a_lightning_modules_usual_names_are_paired(tmp_path, drawn):
    columns = {"train_loss_step": [4, 3], "train_loss_epoch": ["", 9], "val/loss": [6, 5]}
    draw_curves(history(tmp_path / "metrics.csv", **columns), tmp_path / "curves.png")
    assert drawn == {"loss": {"training": [4, 3], "validation": [6, 5]}}


def test_overlaid_groups_show_their_means_under_labels_that_stay_text(tmp_path, drawn):
    seeds = [
        history(tmp_path / "0", eval_f1=[1, 2]),
        history(tmp_path / "1", eval_f1=[3, ""]),
        tmp_path / "not started",
    ]
    other = history(tmp_path / "2", eval_f1=[7, 8])
    draw_overlaid({r"_a $\frac$": seeds, "b": [other]}, tmp_path / "all.png")
    assert drawn == {"f1, validation": {r"_a $\frac$": [2, 2], "b": [7, 8]}}
    with pytest.raises(RelitError, match="have logged no metrics"):
        draw_overlaid({"a": seeds[2:]}, tmp_path / "all.png")
