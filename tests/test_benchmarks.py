"""How `make bench` comes to its verdict. The figures are given, so nothing is timed."""

import numpy as np
import pytest

from benchmarks import __main__ as bench
from benchmarks.peers import Absent
from benchmarks.timing import Row
from benchmarks.tries import findings_of, missed


def row(work, ratio, *, faster=False):
    return Row(work, "plain", np.array([ratio]), 3, 6 if faster else 1.5, "", faster)


@pytest.mark.parametrize(
    ("tries", "status"),
    [
        ([[row("a", 3), row("b", 3, faster=True)]], 0),
        ([[row("a", 4)], [row("a", 2)]], 0),
        ([[row("a", 4), row("b", 2)], [row("a", 2), row("b", 4)]], 0),
        ([[row("a", 4)], [row("a", 4)], [row("a", 3.1)]], 1),
        ([[row("a", 2, faster=True)]] * 3, 1),
        ([[row("a", 4)], [Absent("peer", "broken")], [row("b", 2)]], 1),
    ],
)
def test_a_miss_counts_only_if_it_comes_back_in_every_try(tries, status, monkeypatch, capsys):
    left = list(tries)
    monkeypatch.setattr(bench, "measure", lambda *given: left.pop(0))
    assert bench.main(["rounding"]) == status
    assert not left
    assert ("Missed in all 3 tries" in capsys.readouterr().out) == bool(status)


def test_the_table_says_how_far_the_aim_is(monkeypatch, capsys):
    found = [row("a", 3), row("b", 4, faster=True)]
    monkeypatch.setattr(bench, "measure", lambda *given: found)
    bench.main(["rounding"])
    a, b = capsys.readouterr().out.splitlines()[-4:-2]
    assert "2.00× from the aim" in a and "1.50× from the aim" in b


def test_a_benchmark_that_breaks_is_a_miss():
    (broken,) = missed(findings_of("absent"))
    assert broken.work == "all of absent" and "No module named" in broken.detail
