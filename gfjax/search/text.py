"""A pretrained model as a target: its damage is the KL from float32 on windows of a text."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from gfjax.analysis.fisher import candidates_of, draws_for
from gfjax.analysis.probes import mean_kl
from gfjax.data.corpus import TextOptions
from gfjax.data.scored_text import weighted
from gfjax.display import counted
from gfjax.errors import GfjaxError
from gfjax.files import PathLike
from gfjax.models.other_families import model_of, open_checkpoint
from gfjax.models.staged import Baseline, for_window, keeping
from gfjax.optim.resolved import Precisions, Resolved
from gfjax.policy import Policy
from gfjax.progress import counted_off
from gfjax.rounding.quantizer import Quantizer
from gfjax.search.target import QUICK, SearchTarget

_TOKENS = 6144  # by default
_EVERY = 4  # of so many windows, the search sees one


class OnText(SearchTarget):
    measure, probed = "kl", "KL from float32, in nats per token"

    def __init__(self, model: PathLike, options: TextOptions) -> None:
        checkpoint, name = open_checkpoint(model), options.text
        if options.tokens is None:
            options = options._replace(tokens=_TOKENS)
        self._text = text = options.scored(checkpoint, spread=True)
        self.bos = None if text.is_chat else checkpoint.starts_with_bos(options.bos)
        piece = "conversation" if text.is_chat else "window"
        if len(text) < 2:
            raise GfjaxError(
                f"{name} gives one {piece} of {text.context} tokens, and another is needed to "
                "verify on; use a longer text, raise `tokens=` or lower `context=`"
            )
        self._seen = range(0, len(text), _EVERY)
        self._unseen = [i for i in range(len(text)) if i not in self._seen]
        windows, scored = text.padded()
        self._model = model_of(checkpoint, windows, scored)
        self.name, self.params = checkpoint.name, self._model.params
        self.workload, shape = self._model.workload, (len(text), text.context)
        self.examples = text.context
        self.identity = {"model": checkpoint.sha256, "tokens": text.sha256, "shape": shape}
        # A probe takes two windows, or more where they cost next to nothing.
        self.passes = min(len(self._seen), max(QUICK // 100 // self.pass_work, 2))
        spaced = np.arange(self.passes) * len(self._seen) // self.passes
        self._probed_windows = [self._seen[i] for i in spaced]
        length = "" if text.is_chat else f" of {text.context} tokens"
        self.seen = f"{counted(len(self._seen), piece)}{length} of {name}"
        self.unseen = counted(len(self._unseen), f"other {piece}")
        self._baseline = functools.cache(self._new_baseline)
        self._reference = keeping(lambda i: self._logits(self._float32, i))

    def resolve(self, policy: Policy) -> Resolved:
        return dataclasses.replace(self._model.resolve(policy), among=self.among)

    @functools.cached_property
    def _float32(self) -> Precisions:
        return self.resolve(Policy()).precisions(1.0)

    def _new_baseline(self, i: int) -> Baseline:
        """Only a probe leaves the first blocks alone, so only its windows keep every stage."""
        precisions = for_window(self._float32, i)
        if i in self._probed_windows:
            return self._model.baseline(precisions, i)
        return Baseline(precisions, [self._model.windows[i]])

    def _logits(self, precisions: Precisions, i: int) -> jax.Array:
        return self._model.logits(for_window(precisions, i), i, self._baseline(i))

    def _logits_under(self, policy: Policy) -> Callable[[int], jax.Array]:
        return functools.partial(self._logits, self.resolve(policy).precisions(1.0))

    def _kls(self, logits: Callable[[int], jax.Array], windows: Sequence[int]) -> list[float]:
        """Their mean is that over all the scored tokens."""
        kls, is_brief = [], windows == self._probed_windows
        for i in windows if is_brief else counted_off("windows", windows):
            rows = np.asarray(_row_kls(self._reference(i), logits(i)))
            kls.append(float(jnp.mean(rows[self._model.is_scored(i)])))
        return weighted(kls, self._text.take(windows).counts)

    def probe(self, policy: Policy) -> float:
        return float(np.mean(self._kls(self._logits_under(policy), self._probed_windows)))

    def trial(self, policy: Policy) -> float:
        return float(np.mean(self._kls(self._logits_under(policy), self._seen)))

    def verify(self, policy: Policy) -> list[float]:
        return self._kls(self._logits_under(policy), self._unseen)

    def predict(self, role: str, layers: Sequence[str], formats: Sequence[Quantizer]) -> np.ndarray:
        draws, tables = draws_for(self.passes * self._text.context), []
        for i in counted_off("windows", self._probed_windows):
            noise_key, sign_key = jax.random.split(jax.random.key(1 + i))
            candidates = candidates_of(role, formats, noise_key)
            found = self._model.predict(i, self._baseline(i), candidates, sign_key, draws)
            tables.append([found[layer] for layer in layers])
        counts = self._text.take(self._probed_windows).counts
        return np.average(np.array(tables, np.float64), 0, np.divide(counts, max(counts)))


@jax.jit
def _row_kls(reference: jax.Array, logits: jax.Array) -> jax.Array:
    """Row by row, which stays in a CPU's cache."""
    return jax.lax.map(lambda rows: mean_kl(*rows), (reference, logits))
