"""Language models of the families that our decoder lacks: transformers' own class, imported.

The whole model is one stage, so its compile time grows with its depth.
"""

import copy
import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from gfjax.errors import GfjaxError, located
from gfjax.models.families import FAMILIES
from gfjax.models.generation import NonFiniteLogitsError
from gfjax.models.pretrained import AnyCheckpoint, Checkpoint
from gfjax.models.staged import CheckpointModel, Part, Pretrained, Windows, unrounded
from gfjax.models.torch_checkpoint import IN_PYTHON, TorchCheckpoint, transformers_at_work
from gfjax.optim.resolved import Precisions, Resolved
from gfjax.optim.storage import Storage
from gfjax.policy import Plan, Policy
from gfjax.policy.cost import Workload
from gfjax.policy.evidence import INFERENCE
from gfjax.progress import inner_bar
from gfjax.pytorch import from_torch
from gfjax.transform.model import Model
from gfjax.transform.simulation import Program

# Of the largest logit: what later tokens may change, and by how much PyTorch's own may differ.
_LEAK, _MISMATCH = 1e-4, 1e-2


def open_checkpoint(name: str | os.PathLike[str], revision: str | None = None) -> AnyCheckpoint:
    """Our decoder takes the families that it has."""
    is_ours = str(AnyCheckpoint(name, revision).config.get("model_type")) in FAMILIES
    return (Checkpoint if is_ours else TorchCheckpoint)(name, revision)


def model_of(
    checkpoint: AnyCheckpoint, windows: Windows, scored: Windows
) -> "Pretrained | Imported":
    if isinstance(checkpoint, Checkpoint):
        return Pretrained(checkpoint, windows, scored=scored)
    assert isinstance(checkpoint, TorchCheckpoint)
    return Imported(checkpoint, windows, scored)


def _as_function(module: Any) -> tuple[Callable[..., jax.Array], dict[str, jax.Array]]:
    """From parameters and a window's tokens to its logits; and the parameters."""
    apply, params = from_torch(module)

    def logits(params: Mapping[str, jax.Array], tokens: jax.Array) -> jax.Array:
        return apply(params, input_ids=tokens[None], use_cache=False)["logits"][0]

    return logits, params


def _tied_keys(module: Any) -> dict[str, str]:
    """If the head is tied to a table: that table's key, and the one that the head would have."""
    head = module.get_output_embeddings()
    if head is None or head.weight is not module.get_input_embeddings().weight:
        return {}
    table = next(key for key, x in module.named_parameters() if x is head.weight)
    return {table: next(f"{name}.weight" for name, x in module.named_modules() if x is head)}


def _untied(module: Any) -> Any:
    """A twin that shares all its weights but the head's."""
    twin = copy.deepcopy(module, {id(x): x for x in module.parameters()})
    head = twin.get_output_embeddings()
    head.weight = copy.deepcopy(head.weight)
    return twin


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Whole(Part):
    """The one stage of an imported model."""

    def program(self, params: Any, x: jax.Array) -> Model:
        return Program(self.function, (params, x), {})


class Imported(CheckpointModel):
    """To make one loads the weights, and checks that it computes what transformers does."""

    checkpoint: TorchCheckpoint

    def __init__(self, checkpoint: TorchCheckpoint, windows: Windows, scored: Windows) -> None:
        super().__init__(windows, scored)
        longest = int(np.argmax(list(map(len, windows))))
        self.checkpoint, window = checkpoint, windows[longest]
        with inner_bar("importing from PyTorch", 3) as advance:
            advance(0, "loading the weights")
            module = checkpoint.module()
            self._tied = _tied_keys(module)
            self._untied_logits = functools.cache(lambda: _as_function(_untied(module))[0])
            with located(checkpoint.name):
                expected = _causal_logits(module, window, checkpoint.vocab)
                advance(1, "tracing")
                self._logits, self._params = _as_function(module)
                self._program = self._traced(window)
                advance(2, "comparing with transformers")
                float32 = unrounded(self._program.layout.blocks)
                _check_same(np.asarray(self.logits(float32, longest)), expected)

    def _traced(self, window: np.ndarray) -> Program:
        return Program(self._logits, (self._params, window), {})

    def programs(self) -> list[Program]:
        """One for each window, as the passes take them."""
        return list(map(self._traced, self.windows))

    def resolve(self, policy: Policy) -> Resolved:
        plan = self._program.plan(policy, INFERENCE)
        return Resolved(plan, Storage.of(plan, self.params))

    @functools.cached_property
    def stages(self) -> list[tuple[str, list[str], Part]]:
        whole = Whole(self._logits, None, self._params)
        return [("", list(self._program.layout.blocks), whole)]

    def call(self, number: int, precisions: Precisions) -> tuple[str, Part, Precisions]:
        """GPTQ's values for a tied table are the head's alone: a look-up is no matmul."""
        weights = {self._tied.get(path, path): x for path, x in self._weights.items()}
        function = self._untied_logits() if self._tied.keys() & self._weights else self._logits
        stores = {path: each for path, each in precisions.stores.items() if path not in weights}
        whole = Whole(function, None, {**self._params, **weights})
        return "", whole, precisions._replace(stores=stores)

    def with_weights(self, weights: Mapping[str, Any]) -> "Imported":
        """On the device, since every call takes them all."""
        return super().with_weights(jax.device_put(dict(weights)))

    @property
    def params(self) -> dict[str, jax.Array]:
        return self._params

    @property
    def workload(self) -> Workload:
        return self._program.evidence.workload

    @property
    def source_bytes(self) -> int:
        return self.checkpoint.stored_bytes

    def kv_bytes_per_token(self, plan: Plan) -> None:
        """No role reaches its cache."""

    def continued(self, precisions: Precisions, prompt: np.ndarray, steps: int) -> np.ndarray:
        """With no cache: each token takes a pass over a window of the final length."""
        tokens = np.resize(prompt, len(prompt) + steps)
        for place in range(len(prompt), len(tokens)):
            row = np.asarray(self.on([tokens.copy()]).logits(precisions, 0))[place - 1]
            if not np.isfinite(row.max()):
                raise NonFiniteLogitsError("the logits hold Inf or NaN")
            tokens[place] = row.argmax()
        return tokens


def _causal_logits(module: Any, window: np.ndarray, vocab: int) -> np.ndarray:
    """PyTorch's own. A model that sees later tokens would get a loss that means nothing."""
    import torch

    half = len(window) // 2
    other = np.concatenate([window[:half], (window[half:] + 1) % vocab])
    with transformers_at_work(), torch.no_grad():
        ours, theirs = (
            module(input_ids=torch.tensor(tokens[None]).long(), use_cache=False).logits[0].numpy()
            for tokens in (window, other)
        )
    if _differences(theirs[:half], ours[:half]).max() > _LEAK:
        raise GfjaxError(
            f"{type(module).__name__} looks at later tokens, so it is no causal language model. "
            f"{IN_PYTHON}"
        )
    return ours


def _check_same(logits: np.ndarray, expected: np.ndarray) -> None:
    """In nine rows of ten, since a near tie may send a token to another expert."""
    is_same = np.quantile(_differences(logits, expected), 0.9) <= _MISMATCH
    if np.isfinite(expected).all() and not is_same:
        raise GfjaxError(
            "in float32 its logits are not those that transformers gives; this is a fault in "
            "gfjax, so please report it"
        )


def _differences(logits: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Each row's largest, as a share of the largest logit."""
    return np.abs(logits - expected).max(1) / (np.abs(expected).max() or 1)
