"""Runs a program with no values, and gives what it has found as the `Evidence` of a plan."""

import collections
import itertools
import math
from collections.abc import Sequence

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from gfjax.errors import GfjaxError
from gfjax.policy import Rounders
from gfjax.policy.evidence import Evidence, WeightUse, matmul_roles
from gfjax.policy.precision import CACHED
from gfjax.transform.calls import Call
from gfjax.transform.constants import Constants
from gfjax.transform.elementwise import CACHE_MARKS
from gfjax.transform.interpreter import run
from gfjax.transform.jaxprs import is_inexact, shape_of
from gfjax.transform.layout import FirstUses, Layout, Occurrence
from gfjax.transform.lookups import Lookups
from gfjax.transform.primitives import PRODUCTS, SUMS_ACROSS_DEVICES, computes, describe, has_halves
from gfjax.transform.products import sizes_of
from gfjax.transform.scope import Matmul, Resolver, Scope
from gfjax.transform.sums import is_sum, repeats
from gfjax.transform.values import CLOSED_OVER, Address, Kind, Origin, Value


def address_of(scope: Scope, weight: Origin | None) -> Address:
    """In a custom call a matmul goes by its weight, which is all that it shares with the rule's."""
    if scope.custom_call is None:
        return scope.address
    return (*scope.custom_call, weight.leaf if weight else -1)


class DryRun(Resolver):
    """Interprets a call abstractly, noting its matmuls, its weights' uses and what is unreached."""

    needs_values = False

    def __init__(self, call: Call) -> None:
        super().__init__({}, Rounders())
        self.matmuls: dict[Address, Occurrence] = {}
        self.first_uses: FirstUses = {}
        self.missed: collections.Counter[str] = collections.Counter()
        self.notes: dict[str, None] = {}  # of where the program does not run quite as written
        # The multiply-adds that are summed in a way that no role of a matmul reaches.
        self.hidden: collections.Counter[str] = collections.Counter()
        self.constants, self.lookups = Constants(), Lookups(call)
        # Apart from matmuls: what computes new values, and the other roles that have something to
        # round. Each comes with its innermost scan.
        self._computed: dict[Address, tuple[Address, JaxprEqn]] = {}
        self._roles: set[tuple[Address, Address, str]] = set()
        self._call = call

        def interpret(given: list[Value]) -> None:
            self.constants.use(value.origin for value in run(Scope(self), call.jaxpr, given))

        jax.eval_shape(interpret, call.operands)
        self.lookups.settle({use.weight.leaf for use in self.matmuls.values() if use.weight})

    def _record(self, scope: Scope, weight: Origin | None) -> Occurrence:
        outside = len(scope.custom_call or scope.address)
        loops = {loop: length for loop, (length, _) in scope.loops.items() if len(loop) < outside}
        use = Occurrence(address_of(scope, weight), loops, weight, bool(scope.custom_call))
        if weight is not None:
            use.reused = self.first_uses.setdefault((weight.leaf, weight.row), use) is not use
        return use

    def for_product(self, scope: Scope, matmul: Matmul) -> Rounders:
        address, weight = address_of(scope, matmul.weight), matmul.weight
        own = matmul.eqn.params["precision"]
        if isinstance(own, lax.DotAlgorithm | lax.DotAlgorithmPreset):
            self.notes[f"a matmul asks for the algorithm {own}; the policy takes its place"] = None
        self.constants.use(matmul.origins)
        if not scope.custom_call:
            self.lookups.note_matmul(scope.address, matmul)
        if address not in self.matmuls:
            first = weight and self.first_uses.get((weight.leaf, weight.row))
            if weight and first and first.address in weight.lookups:  # it was on its way here
                del self.first_uses[weight.leaf, weight.row]
            self.matmuls[address] = self._record(scope, weight)
        work = matmul.work._replace(count=matmul.work.count * scope.iterations)
        self.matmuls[address].matmuls.append(matmul._replace(work=work))
        return Rounders()

    def for_custom_call(self, scope: Scope) -> None:
        return None

    def on_equation(self, scope: Scope, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        if "transpose(" in str(eqn.source_info.name_stack):
            raise GfjaxError(
                "this function already holds a backward pass, whose matmuls would be taken for "
                "forward ones; differentiate outside, as in jax.grad(gf.simulate(loss, policy))"
            )
        if has_halves(eqn):
            self.notes["float16 and bfloat16 values and casts run as float32"] = None
        return operands

    def on_result(
        self, scope: Scope, eqn: JaxprEqn, origins: Sequence[Origin], result: Origin
    ) -> Origin:
        name, inputs = eqn.primitive.name, eqn.invars
        if name == "reduce_sum" and origins[0].factors:
            what = f"a multiply and a sum of {origins[0].factors}"
            self.hidden[what] += math.prod(shape_of(inputs[0])) * scope.iterations
        of_integers = name in PRODUCTS and not any(is_inexact(atom.aval) for atom in inputs)
        if of_integers and any(origin.kind > Kind.CONSTANT for origin in origins):
            self.hidden[describe(eqn)] += math.prod(sizes_of(eqn)) * scope.iterations
        for origin in origins:
            if origin.kind == Kind.WEIGHT < result.kind:  # it meets data here
                self._record(scope, origin)
        if computes(eqn) and not (scope.exact and result.kind <= Kind.POSITION):
            self._computed[scope.address] = scope.innermost_loop, eqn
            if name in SUMS_ACROSS_DEVICES:
                self.notes["sums across devices are float32, whatever the accumulator"] = None
        if name != "broadcast_in_dim" and repeats(eqn, origins):
            self._roles.add((scope.address, scope.innermost_loop, "accumulator"))
        if name == "name" and (role := CACHE_MARKS.get(eqn.params["name"])):
            self._roles.add((scope.address, scope.innermost_loop, role))
        if not scope.custom_call:
            self.lookups.note_operation(scope.address, eqn, origins)
        return self.constants.follow(scope.address, eqn, origins, result)

    def on_unreached(self, what: str) -> None:
        self.missed[what] += 1

    def operations(self, layout: Layout) -> dict[str, dict[str, set[str]]]:
        """By layer and role, the names of the operations that it would round, matmuls aside."""
        found: dict[str, dict[str, set[str]]] = {layer: {} for layer in layout.blocks}
        for address in self._computed.keys() - self.constants.exact:
            loop, eqn = self._computed[address]
            roles = ("arithmetic", "accumulator") if is_sum(eqn) else ("arithmetic",)
            for layer, role in itertools.product(layout.layers_at(address, loop), roles):
                found[layer].setdefault(role, set()).add(eqn.primitive.name)
        return found

    def evidence(self, layout: Layout, fallback: str) -> Evidence:
        call = self._call
        roles = {layer: set(own) for layer, own in self.operations(layout).items()}
        for address, loop, role in self._roles:
            for cached in ("", role) if role in CACHED else ("",):
                for layer in layout.layers_at(address, loop, cached):
                    roles[layer].add(role)
        uses: dict[str, WeightUse | None] = dict.fromkeys(call.weights.values())
        suspects: dict[str, str] = {}
        custom: list[str] = []
        matmuls = [matmul for use in self.matmuls.values() for matmul in use.matmuls]
        data = {origin.leaf for matmul in matmuls if matmul.weight for origin in matmul.origins}
        candidates = {leaf: name for leaf, name in call.inputs.items() if leaf not in data}
        candidates[CLOSED_OVER] = "an array that the function closes over"
        for address, use in self.matmuls.items():
            layers = layout.stacks[address].names
            if use.is_custom:
                custom += layers
            for matmul in use.matmuls:
                for layer in layers:
                    roles[layer] |= matmul_roles(matmul.work.left, matmul.work.right)
                for side in matmul.weight_sides:
                    path = call.weights[matmul.origins[side].leaf]
                    uses[path] = _weight_use(matmul, side, layers, uses[path])
                if suspect := _suspect(matmul, candidates):
                    suspects |= dict.fromkeys(layers, suspect)
        lookups = {}
        for leaf, lookup in self.lookups.tables.items():
            roles.setdefault(self.lookups.names[leaf], set()).add("embeddings")
            shape, axes = np.shape(call.operands[leaf].array), lookup.origin.in_leaf(lookup.axes)
            width = math.prod(shape[axis] for axis in (axes.along if axes else [-1]))
            count = math.prod(shape) // max(width, 1)
            lookups[call.weights[leaf]] = WeightUse([self.lookups.names[leaf]], count, width, axes)
        doubts = [
            f"{what} is no matmul, so `weights` and the other roles of one do not reach it; "
            "write it with jnp.einsum"
            for what in self.hidden
            if what.endswith("matrix of weights")
        ]
        return Evidence(
            {layer: frozenset(own) for layer, own in roles.items()},
            layout.workload,
            uses,
            self.hidden.total(),
            suspects,
            custom,
            (*call.doubts, *doubts),
            fallback,
            lookups,
        )


def _weight_use(matmul: Matmul, side: int, layers: list[str], first: WeightUse | None) -> WeightUse:
    origin, work = matmul.origins[side], matmul.work
    if first is not None:  # a Python loop takes a stack's layers one by one
        is_next = origin.row is not None and origin.row == len(first.layers)
        return first._replace(layers=first.layers + layers) if is_next else first
    axes = origin.in_leaf(matmul.axes[side])
    return WeightUse(layers, work.columns if side else work.rows, work.summed, axes)


def _suspect(matmul: Matmul, candidates: dict[int, str]) -> str | None:
    """A matrix from outside that a matmul with no weight applies as it would a weight."""
    if matmul.weight or matmul.origins[0].leaf == matmul.origins[1].leaf:
        return None
    for origin, (along, across) in reversed(list(zip(matmul.origins, matmul.axes, strict=True))):
        is_shared = across and set(along + across) == set(range(len(along + across)))
        if is_shared and origin.leaf in candidates:
            return candidates[origin.leaf]
    return None
