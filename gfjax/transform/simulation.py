"""`simulate` and `plan`: a policy for a model that knows nothing of gfjax."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import JaxprEqn

from gfjax.errors import GfjaxError, warn_of
from gfjax.policy import Plan, Policy, PolicyLike, Rounders, as_policy
from gfjax.policy.evidence import PASSES, TRAINING, Purpose
from gfjax.rounding.primitives import round_value
from gfjax.rounding.quantize import as_floats
from gfjax.rounding.rounder import refuse_delayed, refuse_stateful, with_key
from gfjax.transform.calls import Argnums, trace
from gfjax.transform.dry_run import DryRun, address_of
from gfjax.transform.elementwise import with_mask_marked
from gfjax.transform.hashing import program_hash
from gfjax.transform.interpreter import run
from gfjax.transform.layout import Layout
from gfjax.transform.lookups import Lookup
from gfjax.transform.model import ObservedProduct, Observer, stateful_rounders
from gfjax.transform.scope import CustomRounders, Matmul, Resolver, Scope
from gfjax.transform.values import Address, Arrays, Kind, Value, arrays

Result = TypeVar("Result")


class LayerResolver(Resolver):
    """For a whole model: each equation takes the precision of the layer that it belongs to."""

    def __init__(
        self, program: "Program", rounders: Mapping[str, Rounders], observer: Observer | None
    ) -> None:
        super().__init__(dict(enumerate(rounders.values())), Rounders())
        self._layout, self._found, self._rounders = program.layout, program.dry_run, rounders
        self._paths, self.observer = program.call.weights, observer
        self.exact = {at[: n + 1] for at in self._found.constants.exact for n in range(len(at))}
        tables = self._found.lookups.names.items()
        self._embeddings = {
            leaf: rounders.get(name, Rounders()).embeddings for leaf, name in tables
        }
        self.elementwise |= any(self._embeddings.values())

    def arguments(self, operands: list[Value]) -> list[Value]:
        """The program's own, with tables of positions rounded and masks marked."""
        operands = list(operands)
        for leaf, lookup in self._found.lookups.added.items():
            operands[leaf] = self._rounded(operands[leaf], lookup)
        if any(each.arithmetic for each in self._rounders.values()):
            for leaf in self._found.constants.addends:
                operands[leaf] = with_mask_marked(operands[leaf])
        return operands

    def on_equation(self, scope: Scope, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        if lookup := self._found.lookups.picked.get(scope.address):
            operands = list(operands)
            operands[lookup.side] = self._rounded(operands[lookup.side], lookup)
        return operands

    def _rounded(self, table: Value, lookup: Lookup) -> Value:
        """All of a table is rounded, so that its scales do not depend on the rows picked."""
        if (rounder := self._embeddings[lookup.origin.leaf]) is None:
            return table
        return Value(round_value(as_floats(table.array), rounder, axes=lookup.axes), table.origin)

    def _layers_at(self, scope: Scope, address: Address) -> tuple[list[str], int | jax.Array]:
        stack = self._layout.stacks[address]
        index: int | jax.Array = 0
        for loop, length in stack.loops.items():
            outside = length - 1 if scope.address > loop else 0  # after the scan, or before it
            index = index * length + (scope.loops[loop][1] if loop in scope.loops else outside)
        return stack.names, index

    def _look_up(self, scope: Scope, address: Address) -> Rounders:
        names, index = self._layers_at(scope, address)
        options = [self._rounders[name] for name in names]
        return options[index] if isinstance(index, int) else Rounders.choose(options, index)

    def for_product(self, scope: Scope, matmul: Matmul) -> Rounders:
        return self._look_up(scope, address_of(scope, matmul.weight))

    def for_operation(self, scope: Scope, cached: str = "") -> Rounders:
        owner = self._layout.owner(scope.address, scope.innermost_loop, cached)
        first = next(iter(self._layout.blocks))
        return self._look_up(scope, owner) if owner else self._rounders[first]

    def for_custom_call(self, scope: Scope) -> CustomRounders | None:
        inside = sorted(at for at in self._layout.stacks if at[:-1] == scope.address)
        if self.observer and (inside or scope.custom_call):
            return None  # it is inlined, since its derivative rule would hide its matmuls
        by_weight = {address[-1]: self._look_up(scope, address) for address in inside}
        return by_weight, by_weight[inside[0][-1]] if inside else self.for_operation(scope)

    def may_mask(self, scope: Scope) -> bool:
        return scope.address in self._found.constants.masks

    def on_product(self, scope: Scope, matmul: Matmul, found: ObservedProduct) -> jax.Array:
        assert self.observer is not None
        found = found._replace(own_noise=scope.own_noise)
        if weight := matmul.weight:
            is_picked = weight.kind != Kind.WEIGHT
            found = found._replace(weight=self._paths[weight.leaf], is_picked=is_picked)
        return self.observer(*self._layers_at(scope, address_of(scope, weight)), found)

    def on_unreached(self, what: str) -> None:
        """The dry run has reported it."""


class Program:
    """The `Model` of any function: one call of it, traced, with its layers found and named."""

    def __init__(
        self,
        function: object,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        weight_argnums: Argnums = 0,
        fallback: str = "",
    ) -> None:
        self.call = trace(function, args, kwargs, weight_argnums)
        self.dry_run = DryRun(self.call)
        matmuls = list(self.dry_run.matmuls.values())
        self.layout = Layout(matmuls, self.dry_run.first_uses, self.call.weights)
        self.evidence = self.dry_run.evidence(self.layout, fallback)
        self._operations = self.dry_run.operations(self.layout)

    def plan(self, policy: Policy, purpose: Purpose = PASSES) -> Plan:
        layout, found = self.layout, self.dry_run
        missed = (what if n == 1 else f"{what} ({n} times)" for what, n in found.missed.items())
        notes = [*found.notes, *(f"no role of a matmul reaches {what}" for what in found.hidden)]
        if found.constants.angles:
            notes.append("positions' angles, and their sines and cosines, stay float32")
        if not layout.stacks:
            notes.append("there is no matmul, so only `arithmetic` and `accumulator` act")
        rules, blocks = layout.with_aliases(policy), layout.blocks
        if rules.about(["embeddings"]).rules:
            paths, tables = self.call.weights, found.lookups.names.items()
            blocks = {name: layout.weights[paths[leaf]][0][1] for leaf, name in tables} | blocks
        plan = Plan.of(
            rules,
            list(blocks),
            list(blocks.values()),
            weights=layout.weights,
            stack_axes=layout.stack_axes,
            unreached=tuple(missed),
            notes=tuple(notes),
            operations=self._operations,
            evidence=self.evidence,
            purpose=purpose,
        )
        refuse = refuse_delayed if purpose is TRAINING else refuse_stateful
        refuse(stateful_rounders(itertools.chain(*plan.layers.values())), "gf.simulate")
        return plan

    def run(
        self,
        rounders: Mapping[str, Rounders],
        *,
        update: bool = True,
        inputs: Sequence[jax.Array] = (),
        observer: Observer | None = None,
    ) -> Any:
        """`inputs` take the place of `self.inputs`."""
        if unplanned := self.layout.blocks.keys() - rounders.keys():
            raise GfjaxError(
                f"the model now runs {min(unplanned)!r}, which it did not when its plan was made; "
                "it must have the same layers in training and in evaluation"
            )
        resolver, operands = LayerResolver(self, rounders, observer), self.call.operands
        if inputs:
            operands = [Value(x, old.origin) for x, old in zip(inputs, operands, strict=True)]
        results = run(Scope(resolver), self.call.jaxpr, resolver.arguments(operands))
        return self.call.finish(arrays(results), update)

    @property
    def inputs(self) -> Arrays:
        return arrays(self.call.operands)

    @functools.cached_property
    def code(self) -> str:
        """Equal for calls that differ only in their inputs' values."""
        return program_hash(self.call.jaxpr)

    def seeded(self, rounders: Mapping[str, Rounders], key: jax.Array | None) -> dict[str, Any]:
        """Seeds are dealt in the order of the numbered names, so a mark changes no noise."""
        names = {layer: self.layout.numbered.get(layer, layer) for layer in rounders}
        dealt = with_key({names[layer]: own for layer, own in rounders.items()}, key)
        return {layer: dealt[name] for layer, name in names.items()}


def simulate(
    function: Callable[..., Result],
    policy: PolicyLike | Plan,
    *,
    time: float | jax.Array = 0.0,
    key: jax.Array | None = None,
    weight_argnums: Argnums = 0,
) -> Callable[..., Result]:
    """The same function, computing under a policy. Apply `jit` and `grad` to it as usual.

    Weights are the leaves of the first argument, or a module's parameters, and whatever is
    computed from them alone. Each matmul or convolution is a layer, named after its weight's
    path: `gf.plan` shows the names. Where the policy will not do what it says, there is a
    `PolicyWarning`.

    Args:
        function: Any JAX function, a Flax NNX module (whose state is updated as usual) or an
            Equinox module. It must not hold a backward pass.
        policy: A `Policy`, a `Precision`, a bare format or a plan.
        time: step / steps. It may be traced.
        key: For stochastic rounding; it may be traced. Pass a fresh one at each step.
        weight_argnums: The arguments that hold weights. A module counts as argument 0.

    >>> def model(params, x):
    ...     return x @ params["layer"]["kernel"]
    >>> params = {"layer": {"kernel": jnp.array([3.3, 4.4])}}
    >>> float(gf.simulate(model, gf.Precision(matmul="e4m3"))(params, jnp.array([1.1, 2.2])))
    13.78125
    """
    rules = as_policy(policy)  # type: ignore[arg-type]

    def simulated(*args: object, **kwargs: object) -> Result:
        program = Program(function, args, kwargs, weight_argnums)
        planned = program.plan(rules)
        warn_of(planned.shortfalls())
        return program.run(program.seeded(planned.rounders(time, shared=False), key))

    return simulated


def plan(
    function: Callable[..., object],
    policy: PolicyLike | Plan,
    *args: object,
    weight_argnums: Argnums = 0,
    **kwargs: object,
) -> Plan:
    """What is rounded in each layer when `simulate` is called with these arguments.

    Nothing is computed. The result prints as a table, lists its `warnings()`, and serves as a
    policy. For `gf.optim` it also knows the depth of each parameter, scanned ones included.

    Args:
        function: As for `simulate`.
        policy: A `Policy`, a `Precision`, a bare format or a plan.
        *args, **kwargs: The arguments of one call. Of arrays, only shapes and types are read.
        weight_argnums: As for `simulate`.

    >>> def model(params, x):
    ...     return x @ params["up"]["kernel"] @ params["down"]["kernel"]
    >>> params = {name: {"kernel": jnp.ones((2, 2))} for name in ("up", "down")}
    >>> print(gf.plan(model, gf.Policy("gf16", gf.Rule("down", "bf16")), params, jnp.ones(2)))
    layer  depth  time    precision  matmul
    up     0      0 to 1  gf16       activation (gf16) @ weight (gf16)
    down   0.5    0 to 1  bf16       activation (bf16) @ weight (bf16)
    left in float32: accumulator
    the policy reaches 100.0% of the multiply-adds
    """
    return Program(function, args, kwargs, weight_argnums).plan(as_policy(policy))  # type: ignore[arg-type]
