"""A sample of telemetry, as a run stores it and a page draws it."""

from typing import Any, NamedTuple

import jax
import numpy as np

from gfjax.analysis.instrumentation import LOWEST_EXPONENT, SHARES, Tallies, read
from gfjax.policy import Plan

Sample = dict[str, dict[str, dict[str, Any]]]  # by layer and role


class RunSample(NamedTuple):
    seed: int
    step: int
    layers: Sample
    plan: Plan  # with the formats that the run learned


def as_sample(vectors: Tallies) -> Sample:
    """Histograms keep only the span that is in use, and say at which exponent it begins."""

    def plain(vector: jax.Array) -> dict[str, Any]:
        facts = read(np.asarray(vector))
        (used,) = np.nonzero(facts["exponents"])
        first, last = (used[0], used[-1]) if len(used) else (0, -1)
        return {key: int(facts[key]) for key in ("count", *SHARES)} | {
            "sqnr_db": round(float(facts["sqnr_db"]), 2),
            "all_zero": bool(facts["all_zero"]),
            "lowest_exponent": int(first) + LOWEST_EXPONENT,
            "exponents": facts["exponents"][first : last + 1].astype(np.int64).tolist(),
        }

    return {layer: {name: plain(v) for name, v in row.items()} for layer, row in vectors.items()}
