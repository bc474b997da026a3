"""`program_of`: the one way in which a plan reaches a model, whatever the model is made of."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from flax import nnx

from gfjax.nn.attention import Product
from gfjax.nn.base import Layer, PrecisionState
from gfjax.nn.layers import ROWS, Embed
from gfjax.nn.set_policy import foreign_modules, layers_of
from gfjax.policy import Plan, Policy, Rounders
from gfjax.policy.cost import Work
from gfjax.policy.evidence import PASSES, TRAINING, Evidence, Purpose, WeightUse, matmul_roles
from gfjax.policy.paths import dotted, parent
from gfjax.rounding.blocks import Axes
from gfjax.rounding.rounder import refuse_learned
from gfjax.transform.calls import Argnums
from gfjax.transform.jaxprs import equations
from gfjax.transform.model import Model, ObservedProduct, Observer, stateful_rounders
from gfjax.transform.primitives import PRODUCTS, SCALED_PRODUCTS
from gfjax.transform.simulation import Program

Function = Callable[..., Any]
_BY_SIMULATE = (
    "the model has {}, so gf.simulate applies the policy: `outputs` rounds the results of "
    "matmuls alone, not those of norms, embeddings or activations"
)


class LayerProgram:
    """The `Model` in which the `gf.nn` layers of the function's first argument do the rounding."""

    def __init__(self, function: Function, model: Any, /, *args: Any, **kwargs: Any) -> None:
        self._model, self._call = model, lambda twin: function(twin, *args, **kwargs)

    @functools.cached_property
    def _traced(self) -> tuple[dict[str, list[Work]], bool]:
        workload: dict[str, list[Work]] = {}

        def note(layers: Sequence[str], index: object, found: ObservedProduct) -> jax.Array:
            workload.setdefault(layers[0], []).append(found.work)
            return found.result

        plain = dict.fromkeys(layers_of(self._model), Rounders())
        jaxpr = jax.make_jaxpr(lambda: self.run(plain, update=False, observer=note))()
        names = {each.primitive.name for eqn in jaxpr.eqns for each in equations(eqn)}
        return workload, bool(names & (PRODUCTS | SCALED_PRODUCTS))

    @property
    def has_bare_matmuls(self) -> bool:
        return self._traced[1]

    @functools.cached_property
    def evidence(self) -> Evidence:
        layers, workload = layers_of(self._model), self._traced[0]
        roles = {path: layer._roles for path, layer in layers.items()}
        params = nnx.to_flat_state(nnx.state(self._model, nnx.Param))
        uses: dict[str, WeightUse | None] = {dotted(path): None for path, _ in params}
        for path, (work, *_) in workload.items():
            roles[path] |= matmul_roles(work.left, work.right)
            if weight := layers[path]._weight:
                name, axes = _weight_path(path, layers[path]), Axes(weight[1:], (1 - weight[1],))
                uses[name] = uses[name] or WeightUse([path], work.columns, work.summed, axes)
        lookups = {
            _weight_path(path, layer): WeightUse([path], layer.num_embeddings, layer.features, ROWS)
            for path, layer in layers.items()
            if isinstance(layer, Embed)
        }
        factors = {path: each.factor for path, each in layers.items() if isinstance(each, Product)}
        return Evidence(roles, workload, uses, lookups=lookups, factors=factors)

    def plan(self, policy: Policy, purpose: Purpose = PASSES) -> Plan:
        unreached = ("a matmul outside the gf.nn layers",) if self.has_bare_matmuls else ()
        layers = list(self.evidence.roles)
        plan = Plan.of(policy, layers, evidence=self.evidence, unreached=unreached, purpose=purpose)
        if purpose is not TRAINING:
            precisions = itertools.chain(*plan.layers.values())
            refuse_learned(stateful_rounders(precisions), "this function")
        return plan

    def run(
        self,
        rounders: Mapping[str, Rounders],
        *,
        update: bool = True,
        observer: Observer | None = None,
    ) -> Any:
        """The model keeps its own precisions."""
        twin = nnx.merge(*nnx.split(self._model), copy=not update)
        layers = layers_of(twin)
        for path, own in rounders.items():
            layers[path].rounding = PrecisionState(own)
            if observer:
                weight = _weight_path(path, layers[path]) or None
                layers[path]._observer = functools.partial(_show, observer, path, weight)
        return self._call(twin)


def _show(observer: Observer, layer: str, weight: str | None, found: ObservedProduct) -> jax.Array:
    return observer([layer], 0, found._replace(weight=weight))


def _weight_path(path: str, layer: Layer) -> str:
    """Empty if it has none. A product's weight belongs to a layer beside it."""
    owner = parent(path) if isinstance(layer, Product) else path
    return f"{owner}.{layer._weight[0]}".lstrip(".") if layer._weight else ""


def program_of(
    function: Function, args: Sequence[Any], kwargs: Mapping[str, Any], weight_argnums: Argnums = 0
) -> Model:
    """By the first argument's `gf.nn` layers, if they hold all its weights and all the matmuls.

    Layers that have a policy already go on rounding for themselves. All else is for `simulate`.
    """
    model = args[0] if args else None
    layers = layers_of(model).values() if isinstance(model, nnx.Module) else ()
    if not layers or weight_argnums not in (0, (0,), [0]):
        return Program(function, args, kwargs, weight_argnums)
    if foreign := foreign_modules(args[0]):
        cause = f"parameters outside its gf.nn layers, in {foreign[0]}"
    else:
        program = LayerProgram(function, *args, **kwargs)
        if not program.has_bare_matmuls or any(layer.rounders for layer in layers):
            return program
        cause = "a matmul outside its gf.nn layers"
    return Program(function, args, kwargs, fallback=_BY_SIMULATE.format(cause))
