"""Any function that `simulate` accepts, as a subject. It returns logits, or a loss."""

import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from gfjax.analysis import fisher
from gfjax.analysis.probes import mean_kl
from gfjax.compiler import DETERMINISTIC
from gfjax.display import counted
from gfjax.errors import GfjaxError
from gfjax.optim.resolved import Resolved
from gfjax.optim.storage import Storage
from gfjax.policy import Plan, Policy, Rounders
from gfjax.rounding.quantizer import Quantizer
from gfjax.rounding.rounder import needs_key, with_key
from gfjax.search.target import SearchTarget
from gfjax.transform.model import Observer
from gfjax.transform.simulation import Program

Arguments = tuple[object, ...]
_VERSION = 2  # raise it with any change to what `simulate` rounds


class Function(SearchTarget):
    passes = 1

    def __init__(
        self,
        function: Callable[..., object],
        args: Arguments,
        held_out: Sequence[Arguments],
        measure: str | None,
    ) -> None:
        if not all(isinstance(each, tuple) for each in (args, *held_out)):
            raise GfjaxError(
                "`args` is a tuple of the function's arguments, and `held_out` a list of such "
                "tuples, as in args=(params, x), held_out=[(params, y), (params, z)]"
            )
        self._programs = [Program(function, each, {}) for each in (args, *held_out)]
        first = self._programs[0]
        self.measure = _measure(first, measure)
        self.name = getattr(function, "__name__", type(function).__name__)
        self.workload, self._codes = first.evidence.workload, [each.code for each in self._programs]
        self.probed = "KL from float32" if self.measure == "kl" else "The change in the loss"
        self.seen = "its arguments"
        self.unseen = counted(len(held_out), "held-out input") if held_out else None
        self._compiled: dict[str, Callable[..., jax.Array]] = {}
        self._reference = functools.cache(lambda i: next(self._outputs(Policy(), [i])))

    @functools.cached_property
    def identity(self) -> object:
        """With the float32 results, since what the function closes over can hide anywhere."""
        each = [[*p.inputs, self._reference(i)] for i, p in enumerate(self._programs)]
        return [_VERSION, self._codes, list(map(_digest, each))]

    def resolve(self, policy: Policy) -> Resolved:
        nothing = Storage(Plan.of(Policy(), [""]), {})
        return Resolved(self._programs[0].plan(policy), nothing, among=self.among)

    def _outputs(self, policy: Policy, indices: Sequence[int]) -> Iterator[jax.Array]:
        rounders = self.resolve(policy).precisions(1.0).rounders
        for i in indices:
            program = self._programs[i]
            if self._codes[i] not in self._compiled:
                self._compiled[self._codes[i]] = jax.jit(
                    functools.partial(_output, program), compiler_options=DETERMINISTIC
                )
            key = jax.random.key(i) if needs_key(rounders) else None
            yield self._compiled[self._codes[i]](with_key(rounders, key), program.inputs)

    def _damages(self, policy: Policy, indices: Sequence[int]) -> list[float]:
        """A loss that falls has been disturbed too, so its change counts whatever the sign."""
        pairs = zip(map(self._reference, indices), self._outputs(policy, indices), strict=True)
        return [float(mean_kl(a, b) if self.measure == "kl" else abs(a - b)) for a, b in pairs]

    def probe(self, policy: Policy) -> float:
        return self._damages(policy, [0])[0]

    trial = probe

    def predict(self, role: str, layers: Sequence[str], formats: Sequence[Quantizer]) -> np.ndarray:
        program = self._programs[0]
        plain = dict.fromkeys(program.layout.blocks, Rounders())

        def table(candidates: list[Rounders], inputs: list[jax.Array]) -> jax.Array:
            def run(observer: Observer | None) -> jax.Array:
                return program.run(plain, update=False, inputs=inputs, observer=observer)

            return fisher.predict(run, layers, candidates, jax.random.key(1))

        candidates = fisher.candidates_of(role, formats, jax.random.key(0))
        compiled = jax.jit(table, compiler_options=DETERMINISTIC)
        return np.asarray(compiled(candidates, program.inputs))

    def verify(self, policy: Policy) -> list[float]:
        return self._damages(policy, range(1, len(self._programs)) or [0])


def _output(
    program: Program, rounders: Mapping[str, Rounders], inputs: list[jax.Array]
) -> jax.Array:
    return program.run(rounders, update=False, inputs=inputs)


def _measure(program: Program, wanted: str | None) -> str:
    plain = dict.fromkeys(program.layout.blocks, Rounders())
    result = jax.eval_shape(functools.partial(_output, program, plain), program.inputs)
    if not isinstance(result, jax.ShapeDtypeStruct):
        raise GfjaxError(
            f"the function returns a {type(result).__name__}; wrap it in one that returns the "
            "logits or the loss alone"
        )
    shape = result.shape
    found = "loss" if shape == () else "kl" if shape and shape[-1] > 1 else None
    if found is None or wanted not in (None, found):
        raise GfjaxError(
            "max_kl is for a function that returns logits, with classes on the last axis, and "
            f"max_loss for one that returns a single number; this one returns the shape {shape}"
        )
    return found


def _digest(arrays: Sequence[jax.Array | np.ndarray]) -> str:
    digest = hashlib.sha256()
    for x in arrays:
        is_key = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(x) if is_key else x).tobytes())
    return digest.hexdigest()
