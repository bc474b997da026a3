"""`program_of`: the one way in which a plan reaches a model, whatever the model is made of."""

import functools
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
from gfjax.transform.primitives import PRODUCTS, SCALED_PRODUCTS
from gfjax.transform.products import Observer
from gfjax.transform.simulation import Program

Function = Callable[..., Any]
_BY_SIMULATE = (
    "the model has {}, so gf.simulate applies the policy: the layers have its names, and "
    "`outputs` rounds the results of matmuls alone, not those of norms, embeddings or activations"
)


class LayerProgram:
    """As `Program`, but the `gf.nn` layers of the function's first argument do the rounding."""

    def __init__(self, function: Function, model: Any, /, *args: Any, **kwargs: Any) -> None:
        self._model, self._call = model, lambda twin: function(twin, *args, **kwargs)

    @functools.cached_property
    def _traced(self) -> tuple[dict[str, list[Work]], bool]:
        twin, workload = nnx.clone(self._model), dict[str, list[Work]]()

        def note(path: str, layer: Layer, *sizes: int) -> None:
            roles = "activations", layer._right_role, layer._cached
            workload.setdefault(path, []).append(Work._make((*sizes, *roles)))

        for path, layer in layers_of(twin).items():
            layer._observer = functools.partial(note, path, layer)
        plain = dict.fromkeys(layers_of(twin), Rounders())
        jaxpr = jax.make_jaxpr(lambda: self._run(twin, plain, update=False))()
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
                axes = Axes((weight[1],), (1 - weight[1],))
                name = _weight_path(path, layers[path], weight[0])
                uses[name] = uses[name] or WeightUse([path], work.columns, work.summed, axes)
        lookups = {
            _weight_path(path, layer, "embedding"): WeightUse(
                [path], layer.num_embeddings, layer.features, ROWS
            )
            for path, layer in layers.items()
            if isinstance(layer, Embed)
        }
        return Evidence(roles, workload, uses, lookups=lookups)

    def plan(self, policy: Policy, purpose: Purpose = PASSES) -> Plan:
        unreached = ("a matmul outside the gf.nn layers",) * self.has_bare_matmuls
        plan = Plan.of(
            policy,
            list(self.evidence.roles),
            evidence=self.evidence,
            unreached=unreached,
            purpose=purpose,
        )
        if purpose is not TRAINING:
            refuse_learned([plan.rounders(start) for start in plan.starts], "this function")
        return plan

    def run(
        self,
        rounders: Mapping[str, Rounders],
        *,
        update: bool = True,
        observer: Observer | None = None,
    ) -> Any:
        """The model keeps its own precisions. With `update`, it takes the call's new state.

        An `observer` is shown each matmul.
        """
        return self._run(self._model, rounders, update, observer)

    def _run(
        self,
        model: nnx.Module,
        rounders: Mapping[str, Rounders],
        update: bool,
        observer: Observer | None = None,
    ) -> Any:
        twin = nnx.merge(*nnx.split(model), copy=not update)
        layers = layers_of(twin)
        for path, own in rounders.items():
            layers[path].rounding = PrecisionState(own)
            if observer:
                layers[path]._on_product = functools.partial(observer, [path], 0)
        return self._call(twin)


def _weight_path(path: str, layer: Layer, name: str) -> str:
    """A product's weight belongs to a layer beside it."""
    return f"{parent(path) if isinstance(layer, Product) else path}.{name}".lstrip(".")


def program_of(
    function: Function, args: Sequence[Any], kwargs: Mapping[str, Any], weight_argnums: Argnums = 0
) -> LayerProgram | Program:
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
