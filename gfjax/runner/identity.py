"""All that determines a run. Its hash names the run's folder."""

from typing import Any

from gfjax.policy import Plan, Precision
from gfjax.rounding.quantizer import FLOAT32
from gfjax.runner.config import Arm, Experiment
from gfjax.runner.store import fingerprint

# Raise it with any change that moves a bit of a result, so that old runs never mix with new.
NUMERICS_VERSION = 1


def _canonical(precision: Precision) -> dict[str, Any]:
    """Without names, and without roles that change nothing."""
    return {
        role: quantizer.format.layout | quantizer.options
        for role, quantizer in precision.roles.items()
        if quantizer != FLOAT32
    }


def run_id(experiment: Experiment, data: dict[str, Any], arm: Arm, seed: int) -> str:
    return fingerprint(
        {
            "numerics": NUMERICS_VERSION,
            "data": {key: data[key] for key in ("sha256", "train_tokens", "eval_tokens")},
            "model": experiment.model.model_dump(),
            "train": arm.train.model_dump(exclude={"log_every", "checkpoint_every"}),
            "starts": arm.plan.starts,
            "layers": {path: list(map(_canonical, row)) for path, row in arm.plan.layers.items()},
            "seed": seed,
        }
    )


def probe_id(plan: Plan) -> str:
    """Names a probe of some weights under the plan's last phase."""
    layers = {path: _canonical(row[-1]) for path, row in plan.layers.items()}
    return fingerprint({"numerics": NUMERICS_VERSION, "layers": layers})
