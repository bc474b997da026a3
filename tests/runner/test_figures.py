"""What a figure leaves out, it names."""

from types import SimpleNamespace

import pytest
from matplotlib.figure import Figure

from gfjax.reports.html.run_page import _scale_losses


@pytest.mark.parametrize(
    ("curves", "notes"),
    [
        ({"a": [2, 1.5]}, []),
        ({"recovers": [9, 1], "diverged": []}, []),
        ({"a": [2, 1.5], "b": [9, 8]}, ["↑ ending above: b"]),
        ({"a": [1, 1e6], "b": [9, 8]}, ["↑ ending above: 2 arms"]),
    ],
)
def test_a_loss_curve_that_ends_above_its_axes_is_named(curves, notes):
    axes, arms = Figure().subplots(), {"fp32": [1, 0.5]} | curves
    for curve in arms.values():
        axes.plot(curve)
    _scale_losses(axes, SimpleNamespace(arms=arms, baseline="fp32", task="regress"))
    assert [text.get_text() for text in axes.texts] == notes
    assert axes.get_ylim()[1] < 3
