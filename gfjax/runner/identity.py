"""All that determines a run. Its hash names the run's folder."""

from typing import Any

from gfjax.policy import Plan, Precision
from gfjax.policy.export import roles_as_data
from gfjax.rounding.quantizer import FLOAT32
from gfjax.runner.arm import Arm
from gfjax.runner.config import Experiment
from gfjax.runner.store import fingerprint

# Raise it with any change that moves a bit of a result, so that old runs never mix with new.
NUMERICS_VERSION = 1


def _canonical(precision: Precision) -> dict[str, Any]:
    """Without names, and without roles that change nothing."""
    changing = {role: value for role, value in precision.roles.items() if value != FLOAT32}
    return roles_as_data(Precision(**changing), named=False)


def _schedule(plan: Plan) -> dict[str, Any]:
    layers = {path: list(map(_canonical, row)) for path, row in plan.layers.items()}
    return {"starts": plan.starts, "layers": layers}


def run_id(experiment: Experiment, data: dict[str, Any], arm: Arm, seed: int) -> str:
    return fingerprint(
        {
            "numerics": NUMERICS_VERSION,
            "data": {key: data[key] for key in ("sha256", "train_tokens", "eval_tokens")},
            "model": [experiment.architecture(data["vocab"]).identity, experiment.model.context],
            "train": arm.train.model_dump(
                exclude={"log_every", "checkpoint_every", "telemetry_every"}, exclude_none=True
            ),
            "compute": _schedule(arm.plan),
            "storage": _schedule(arm.storage.plan),
            "seed": seed,
        }
    )


def probe_id(arm: Arm) -> str:
    """Names a probe of some weights under the arm's last precision."""
    last = [
        {path: _canonical(row[-1]) for path, row in plan.layers.items()}
        for plan in (arm.plan, arm.storage.plan)
    ]
    return fingerprint(
        {"numerics": NUMERICS_VERSION, "layers": last, "scale": arm.train.loss_scale}
    )
