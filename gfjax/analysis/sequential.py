"""How strict each Student's t interval must be, if one looks again after every new value.

These are repeated confidence intervals, as in rpact's `getRepeatedConfidenceIntervals`, on Pocock's
boundary: every look has one nominal level, set so that the chance of any miss is the one wanted.

That chance is integrated, not simulated. For normal values, take the angle whose tangent is
t / √(n - 1). It says how far the n values lean towards a common sign, it is independent of their
size, and so it is a Markov chain. Its distribution is carried from look to look on a grid.
"""

import functools
import math

import numpy as np

FIRST_LOOK = 3
_LAST_INTEGRATED = 48  # later steps are too short for the grid, and near enough to a diffusion
_CELLS = 48
_ANGLES = np.linspace(-math.pi / 2, math.pi / 2, 1025)


@functools.cache
def nominal_level(chance: float, last: int) -> float:
    """The two-sided level of each look, from the third to `last`, for this chance of any miss."""
    from scipy.optimize import brentq  # slow to import, and `import gfjax` has no need of it

    if last == FIRST_LOOK:
        return chance

    def excess(log_level: float) -> float:
        return math.log(_chance_of_a_miss(math.exp(log_level), last) / chance)

    return math.exp(brentq(excess, math.log(chance / last), math.log(chance), xtol=1e-4))


def _chance_of_a_miss(level: float, last: int) -> float:
    """That any interval of this level misses the mean of normal values."""
    edges = _edges(FIRST_LOOK, level)
    masses = 2 * np.diff(_below(FIRST_LOOK - 1, edges))  # of the paths that have not missed
    missed = level
    for n in range(FIRST_LOOK, min(last, _LAST_INTEGRATED)):
        centres = (edges[:-1] + edges[1:]) / 2
        edges = _edges(n + 1, level)
        beyond = masses @ _next_beyond(n, centres, edges)
        masses = -np.diff(beyond)
        missed += beyond[-1]
    return missed + _late_misses(level, last)


def _edges(n: int, level: float) -> np.ndarray:
    """Of the cells from zero to the angle at which the interval of n values begins to miss."""
    from scipy.special import stdtrit

    critical = -stdtrit(n - 1, level / 2)
    return np.linspace(0, math.atan(critical / math.sqrt(n - 1)), _CELLS + 1)


def _next_beyond(n: int, angles: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """[angle, edge]: the chance that one more value takes the angle of n values beyond ±edge.

    Scale the n values to length 1, so that they sum to √n · sin(angle), and call the next value
    tan(θ). The next angle's sine is then (sum · cos θ + sin θ) / √(n + 1), a sinusoid in θ,
    which is beyond an edge on one arc about its crest and on one about its trough.
    """
    total = math.sqrt(n) * np.sin(angles)[:, None]
    amplitude = np.hypot(total, 1) / math.sqrt(n + 1)
    half_arc = np.arccos(np.minimum(np.sin(edges) / amplitude, 1))
    crest = np.arctan2(1, total)

    def on_arc(centre: np.ndarray) -> np.ndarray:
        return _below(n, centre + half_arc) - _below(n, centre - half_arc)

    return on_arc(crest) + on_arc(crest - math.pi)


def _below(freedom: int, angles: np.ndarray) -> np.ndarray:
    """The distribution function of the angle whose tangent is Student's t / √freedom."""
    return np.interp(angles, _ANGLES, _tabulated(freedom))


@functools.cache
def _tabulated(freedom: int) -> np.ndarray:
    from scipy.special import stdtr

    return stdtr(freedom, math.sqrt(freedom) * np.tan(_ANGLES))


def _late_misses(level: float, last: int) -> float:
    """The chance of a first miss after the looks that are integrated, a little overstated.

    A diffusion that is watched without a break first passes z deviations at a rate of z · φ(z)
    for each unit of log n, or less. One who looks only at whole n sees fewer of its crossings.
    """
    from scipy.special import ndtri

    z = -ndtri(level / 2)
    density = math.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)
    return z * density * math.log(max(last / _LAST_INTEGRATED, 1))
