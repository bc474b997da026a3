"""Any function that `simulate` accepts, as a subject."""

import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gfjax.analysis import fisher
from gfjax.compiler import DETERMINISTIC
from gfjax.display import counted
from gfjax.errors import GfjaxError
from gfjax.optim.resolved import Resolved
from gfjax.optim.storage import Storage
from gfjax.policy import Plan, Policy, Rounders
from gfjax.rounding.quantizer import Quantizer
from gfjax.rounding.rounder import needs_key, with_key
from gfjax.search.measures import RELATIVE_ERROR, Damage, Measure, measure_for
from gfjax.search.target import SearchTarget
from gfjax.transform.model import Observer
from gfjax.transform.simulation import Program

Arguments = tuple[object, ...]
_VERSION = 2  # raise it with any change to what `simulate` rounds


class Function(SearchTarget):
    passes, stores_params = 1, False

    def __init__(
        self,
        function: Callable[..., object],
        args: Arguments,
        held_out: Sequence[Arguments],
        measure: str | None,
        damage: Damage | None = None,
        *,
        is_searched: bool = True,
    ) -> None:
        if not all(isinstance(each, tuple) for each in (args, *held_out)):
            raise GfjaxError(
                "`args` is a tuple of the function's arguments, and `held_out` a list of such "
                "tuples, as in args=(params, x), held_out=[(params, y), (params, z)]"
            )
        self._programs = [Program(function, each, {}) for each in (args, *held_out)]
        first = self._programs[0]
        self._measure = self._probing = measure_for(_shapes(first), measure, damage)
        self.name = getattr(function, "__name__", type(function).__name__)
        self.workload, self._codes = first.evidence.workload, [each.code for each in self._programs]
        self.params = {path: first.inputs[leaf] for leaf, path in first.call.weights.items()}
        self.examples, self.energy_per = _examples(args)
        self.seen = "its arguments"
        self.unseen = counted(len(held_out), "held-out input") if held_out else None
        self._compiled: dict[str, Callable[..., Any]] = {}
        self._reference = functools.cache(lambda i: next(self._outputs(Policy(), [i])))
        if damage is not None:
            self.is_storable = False  # nothing shows whether two functions measure alike
            self._measure.check(self._reference(0))
            if is_searched and self._measure.moves_in_steps(self._reference(0)):
                self._probing = RELATIVE_ERROR
        self.measure, self.probed = self._measure.key, self._probing.words

    @functools.cached_property
    def identity(self) -> object:
        """With the float32 results, since what the function closes over can hide anywhere."""
        each = [(p.inputs, self._reference(i)) for i, p in enumerate(self._programs)]
        facts = [_VERSION, self._codes, list(map(_digest, each))]
        # An array of embeddings can have a KL too.
        return [*facts, self.measure] if self.measure == "damage" else facts

    def resolve(self, policy: Policy) -> Resolved:
        nothing = Storage(Plan.of(Policy(), [""]), {})
        return Resolved(self._programs[0].plan(policy), nothing, among=self.among)

    def _outputs(self, policy: Policy, indices: Sequence[int]) -> Iterator[Any]:
        rounders = self.resolve(policy).precisions(1.0).rounders
        for i in indices:
            program = self._programs[i]
            if self._codes[i] not in self._compiled:
                run = functools.partial(_output, program, self._measure)
                self._compiled[self._codes[i]] = jax.jit(run, compiler_options=DETERMINISTIC)
            key = jax.random.key(i) if needs_key(rounders) else None
            yield self._compiled[self._codes[i]](with_key(rounders, key), program.inputs)

    def _damages(self, measure: Measure, policy: Policy, indices: Sequence[int]) -> list[float]:
        return list(map(measure.of, map(self._reference, indices), self._outputs(policy, indices)))

    def probe(self, policy: Policy) -> float:
        return self._damages(self._probing, policy, [0])[0]

    def trial(self, policy: Policy) -> float:
        return self._damages(self._measure, policy, [0])[0]

    def predict(self, role: str, layers: Sequence[str], formats: Sequence[Quantizer]) -> np.ndarray:
        program = self._programs[0]
        plain = dict.fromkeys(program.layout.blocks, Rounders())

        def table(candidates: list[Rounders], inputs: list[jax.Array]) -> jax.Array:
            def run(observer: Observer | None) -> jax.Array:
                return _output(program, self._measure, plain, inputs, observer)

            return fisher.predict(run, layers, candidates, jax.random.key(1))

        candidates = fisher.candidates_of(role, formats, jax.random.key(0))
        compiled = jax.jit(table, compiler_options=DETERMINISTIC)
        return np.asarray(compiled(candidates, program.inputs))

    def verify(self, policy: Policy) -> list[float]:
        return self._damages(self._measure, policy, range(1, len(self._programs)) or [0])


def _output(
    program: Program,
    measure: Measure,
    rounders: Mapping[str, Rounders],
    inputs: list[jax.Array],
    observer: Observer | None = None,
) -> Any:
    return measure.part_of(program.run(rounders, update=False, inputs=inputs, observer=observer))


def _shapes(program: Program) -> Any:
    def result(inputs: list[jax.Array]) -> Any:
        plain = dict.fromkeys(program.layout.blocks, Rounders())
        found = program.run(plain, update=False, inputs=inputs)
        for leaf in jax.tree.leaves(found):
            if not isinstance(leaf, jax.Array | int | float):
                raise GfjaxError(
                    f"the function's result holds a {type(leaf).__name__}; wrap it in one that "
                    "returns arrays, alone or in dicts, tuples or other pytrees"
                )
        return found

    return jax.eval_shape(result, program.inputs)


def _examples(args: Arguments) -> tuple[int, str]:
    """By the first array of data with two axes or more. Its integers are tokens."""
    for x in jax.tree.leaves(args[1:] or args):
        if getattr(x, "ndim", 0) > 1 and x.size:
            return (
                (x.size, "token") if jnp.issubdtype(x.dtype, jnp.integer) else (len(x), "example")
            )
    return 1, "example"


def _digest(arrays: object) -> str:
    digest = hashlib.sha256()
    for x in jax.tree.leaves(arrays):
        is_key = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(x) if is_key else x).tobytes())
    return digest.hexdigest()
