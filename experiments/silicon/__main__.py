"""Does GF16 deserve silicon?"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import gfjax as gf
from experiments.common import MODELS, Study, shakespeare
from experiments.silicon.figure import draw
from experiments.silicon.kernels import kernel_errors
from experiments.silicon.units import Units, cheapest_adequate, in_linear_layers
from gfjax.analysis.probes import mean_kl
from gfjax.models.staged import StagedDecoder
from gfjax.policy.yaml import read_yaml
from gfjax.reports.html.page import Drawing
from gfjax.results.runs import RunResults

Operands = tuple[jax.Array, jax.Array, jax.Array]  # a layer's input, weights and cotangent


def pretrained_kl(model: StagedDecoder, units: Units) -> dict[str, float]:
    def logits(policy: gf.Policy) -> jax.Array:
        precisions = model.resolve(policy).precisions(1.0)
        return jnp.concatenate([model.logits(precisions, i) for i in range(len(model.windows))])

    reference = logits(gf.Policy())
    return {
        name: float(mean_kl(reference, logits(in_linear_layers(unit))))
        for name, unit in units.items()
    }


def training_operands(study: Study) -> Operands:
    """Of the first MLP's first layer, on one batch, at the end of a run in float32."""
    study.train("config", "seeds=1", out="operands")
    model: Any = gf.runner.load_model(study.runs / "operands")
    windows = np.load(next((study.runs / "operands" / "held-out").iterdir()))[:12].astype(np.int32)
    mlp = model.blocks[0].mlp
    weights = mlp.up.kernel[...]

    def loss(offset: jax.Array) -> tuple[jax.Array, jax.Array]:
        inputs = []

        def up(x: jax.Array) -> jax.Array:
            inputs.append(x)
            return x @ weights + offset

        own = nnx.clone(model)
        own.blocks[0].mlp.up = nnx.static(up)
        logits = own(windows[:, :-1])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:])
        return losses.mean(), inputs[0]

    zeros = jnp.zeros((windows[:, 1:].size, weights.shape[1]))
    cotangent, x = jax.jit(jax.grad(loss, has_aux=True))(zeros)
    return x, weights, cotangent


def training_error(operands: Operands, units: Units) -> dict[str, float]:
    """The relative squared errors of the layer's three matmuls, added up."""

    @functools.partial(jax.jit, static_argnums=0)
    def products(unit: gf.Precision, x: jax.Array, w: jax.Array, cotangent: jax.Array) -> Any:
        y, backward = jax.vjp(lambda x, w: gf.matmul(x, w, unit), x, w)
        return y, *backward(cotangent)

    def error(unit: gf.Precision) -> float:
        pairs = zip(products(gf.Precision(), *operands), products(unit, *operands), strict=True)
        return sum(10 ** (-gf.compare(*pair).sqnr_db / 10) for pair in pairs)

    return {name: error(unit) for name, unit in units.items()}


def priced(unit: gf.Precision) -> dict[str, Any]:
    cost = gf.hardware.cost(unit)
    return {"unit": cost.unit, "area": cost.area, "energy": cost.energy}


def pretrained() -> dict[str, Any]:
    model = MODELS["pythia-70m"]
    windows = gf.models.tokenize(model, shakespeare().read_text("utf-8")[:4096])[:512]
    staged = StagedDecoder(gf.models.load_pretrained(model), windows.reshape(2, 256))
    units, measured = cheapest_adequate(functools.partial(pretrained_kl, staged))
    return {
        name: priced(unit) | {"kl": measured[name][str(unit.accumulator)], "tried": measured[name]}
        for name, unit in units.items()
    }


def training(study: Study) -> dict[str, Any]:
    units, measured = cheapest_adequate(functools.partial(training_error, training_operands(study)))
    config = read_yaml(study.folder / "config.yaml")
    config["arms"] |= {name: in_linear_layers(unit) for name, unit in units.items()}
    arms = RunResults.model_validate(gf.runner.run(config, study.runs / "config")).arms
    return {
        name: priced(unit) | {"arm": arms[name], "tried": measured[name]}
        for name, unit in units.items()
    }


if __name__ == "__main__":
    study = Study(__file__)
    results = {
        "kernels": {f: kernel_errors(f) for f in ("gf16", "bf16", "fp16", "posit16", "takum16")},
        "pretrained": pretrained(),
        "training": training(study),
    }
    study.save(results, Drawing("figure", 3.8, functools.partial(draw, results)))
