"""How close the estimates of a scan come to direct measurements, on two pretrained models."""

import time
from collections.abc import Iterator

import numpy as np
from scipy import stats

from benchmarks.timing import Row
from experiments.common import MODELS, shakespeare
from gfjax.data.corpus import TextOptions
from gfjax.search.scans import GradientScan, NoiseScan, SensitivityScan
from gfjax.search.schedules import Schedule
from gfjax.search.spaces import space_to_search
from gfjax.search.text import OnText

ENTRIES = 32
NAMES = ("pythia-70m", "SmolLM2-135M")


def compared(name: str) -> Iterator[Row]:
    """On the same entries, drawn at random from those that neither scan has measured."""
    target = OnText(MODELS[name], TextOptions(shakespeare()))
    space = space_to_search(target, "matmul", None, "bits", "gradient")

    def probe(schedule: Schedule) -> float:
        return target.probe(space.policy(schedule))

    probe(space.golden())  # loads the weights, and compiles what both scans use
    gradient = GradientScan(space, probe, lambda qs: target.predict("matmul", space.layers, qs))
    scans, seconds = (gradient, NoiseScan(space, probe)), []
    for scan in scans:
        began = time.perf_counter()
        scan.begin(lambda done: None)
        seconds.append(time.perf_counter() - began)
    estimated = np.argwhere(np.isnan(scans[0].measured) & np.isnan(scans[1].measured))
    places = np.random.default_rng(0).permutation(estimated)[:ENTRIES]
    direct = SensitivityScan(space, probe)
    measured = np.array([direct.measure(*place) for place in places])
    for scan, spent in zip(scans, seconds, strict=True):
        estimates, work = scan.table()[*places.T], f"{name}, --scan {scan.name}"
        factors = np.maximum(estimates / measured, measured / estimates)
        rank = stats.spearmanr(estimates, measured).statistic
        musts = (1.2, 1) if scan is gradient else (None, None)
        detail = f"{factors.max():.3g}× at most; the scan took {spent:.3g} s"
        yield Row(f"{work}: error", f"{ENTRIES} measured", factors, musts[0], None, detail)
        lost, detail = np.array([(1 - rank) / 0.02]), f"rank correlation {rank:.4f}"
        yield Row(f"{work}: 1 - rank correlation", "0.02", lost, musts[1], None, detail)


def rows() -> Iterator[Row]:
    for name in NAMES:
        yield from compared(name)
