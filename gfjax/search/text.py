"""A pretrained model as a target: its damage is the KL from float32 on windows of a text."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np
from flax import nnx

from gfjax.analysis.fisher import candidates_of, draws_for
from gfjax.analysis.probes import mean_kl
from gfjax.data.corpus import TextOptions
from gfjax.display import counted
from gfjax.errors import GfjaxError
from gfjax.files import PathLike
from gfjax.models.pretrained import Checkpoint
from gfjax.models.staged import Baseline, Pretrained, for_window, resolve, tokens_sha256
from gfjax.optim.resolved import Precisions, Resolved
from gfjax.policy import Policy
from gfjax.rounding.quantizer import Quantizer
from gfjax.search.target import QUICK, SearchTarget

_TOKENS = 6144  # by default
_KEPT_LOGITS = 2**28  # of float32's; any beyond these are computed again
_EVERY = 4  # of so many windows, the search sees one


class OnText(SearchTarget):
    measure, probed = "kl", "KL from float32, in nats per token"

    def __init__(self, model: PathLike, options: TextOptions) -> None:
        checkpoint, text = Checkpoint(model), options.text
        self.bos = checkpoint.starts_with_bos(options.bos)
        if options.tokens is None:
            options = options._replace(tokens=_TOKENS)
        windows = options.windows(checkpoint, spread=True)
        if len(windows) < 2:
            raise GfjaxError(
                f"{text} gives one window of {windows.shape[1]} tokens, and another is needed to "
                "verify on; use a longer text, raise `tokens=` or lower `context=`"
            )
        self._seen = range(0, len(windows), _EVERY)
        self._unseen = [i for i in range(len(windows)) if i not in self._seen]
        self.name, self.params = checkpoint.name, nnx.state(checkpoint.abstract)
        self._model = Pretrained(checkpoint, windows)
        tokens_hash, self.workload = tokens_sha256(windows), self._model.workload
        self.identity = {"model": checkpoint.sha256, "tokens": tokens_hash, "shape": windows.shape}
        # A probe takes two windows, or more where they cost next to nothing.
        self.passes = min(len(self._seen), max(QUICK // 100 // self.pass_work, 2))
        spaced = np.arange(self.passes) * len(self._seen) // self.passes
        self._probed_windows = [self._seen[i] for i in spaced]
        self.seen = f"{counted(len(self._seen), 'window')} of {windows.shape[1]} tokens of {text}"
        self.unseen = counted(len(self._unseen), "other window")
        kept = _KEPT_LOGITS // (windows.shape[1] * checkpoint.decoder_config.vocab)
        self._kept = {*self._probed_windows, *[*self._seen, *self._unseen][:kept]}
        self._references: dict[int, jax.Array] = {}
        self._baseline = functools.cache(self._new_baseline)

    def resolve(self, policy: Policy) -> Resolved:
        return dataclasses.replace(resolve(policy, self._model.checkpoint), among=self.among)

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

    def _reference(self, i: int) -> jax.Array:
        logits = self._references[i] if i in self._references else self._logits(self._float32, i)
        return self._references.setdefault(i, logits) if i in self._kept else logits

    def _kls(self, policy: Policy, windows: Sequence[int]) -> list[float]:
        precisions = self.resolve(policy).precisions(1.0)
        return [float(_scored_kl(self._reference(i), self._logits(precisions, i))) for i in windows]

    def probe(self, policy: Policy) -> float:
        return float(np.mean(self._kls(policy, self._probed_windows)))

    def trial(self, policy: Policy) -> float:
        return float(np.mean(self._kls(policy, self._seen)))

    def verify(self, policy: Policy) -> list[float]:
        return self._kls(policy, self._unseen)

    def predict(self, role: str, layers: Sequence[str], formats: Sequence[Quantizer]) -> np.ndarray:
        draws, tables = draws_for(self.passes * len(self._model.windows[0])), []
        for i in self._probed_windows:
            noise_key, sign_key = jax.random.split(jax.random.key(1 + i))
            candidates = candidates_of(role, formats, noise_key)
            found = self._model.predict(self._baseline(i), candidates, sign_key, draws)
            tables.append([found[layer] for layer in layers])
        return np.array(tables, np.float64).mean(0)


@jax.jit
def _scored_kl(reference: jax.Array, logits: jax.Array) -> jax.Array:
    """Row by row, which stays in a CPU's cache. The last row predicts no token."""
    return jax.lax.map(lambda rows: mean_kl(*rows), (reference, logits))[:-1].mean()
