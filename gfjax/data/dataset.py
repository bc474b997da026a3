"""`Dataset`: what the runner asks of its data, be that a corpus or arrays."""

from typing import Any, NamedTuple, NotRequired, Protocol, cast

import jax
import numpy as np
from typing_extensions import TypedDict  # which pydantic needs, before Python 3.12


class CorpusFacts(TypedDict):
    """What a run records of its corpus."""

    source: str
    sha256: str
    vocab: int
    alphabet: str | None
    train_tokens: int
    held_out_tokens: int
    eval_tokens: int
    bos: NotRequired[int]  # the token that every window starts with
    tuning: NotRequired[int]  # in a run of `tune`, the training tokens that it holds out


class ColumnFacts(TypedDict):
    name: str
    kind: str
    words: NotRequired[list[str]]  # in the order of their features, or of the logits


class TableFacts(TypedDict):
    features: list[ColumnFacts]
    targets: list[ColumnFacts]
    ignored: list[str]


class Moments(NamedTuple):
    """The mean and the standard deviation over the training rows: of each column, or of all."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)


class StoredMoments(TypedDict):
    mean: list[float]
    std: list[float]


class ArrayFacts(TypedDict):
    """What a run records of its arrays. Shapes are one example's, and types those of a batch."""

    source: str
    sha256: str
    shape: list[int]
    dtype: str
    mean: float  # of the training rows' x
    std: float
    target_shape: list[int]
    target_dtype: str
    outputs: int
    train_examples: int
    held_out_examples: int
    eval_examples: int
    feature_moments: NotRequired[StoredMoments]  # where an example is a row
    target_moments: NotRequired[StoredMoments]  # of a regression
    target_sha256: NotRequired[str]  # of its targets in float64, as they are standardised
    table: NotRequired[TableFacts]
    tuning: NotRequired[int]  # in a run of `tune`, the training examples that it holds out


Facts = CorpusFacts | ArrayFacts
STANDARD_Y = "standard_y"  # the field of a regression's records that the model is trained on
WEIGHT = "weight"  # the field of a conversation's record that says how much each token counts


class Dataset(Protocol):
    """Examples are the rows of one array: windows of tokens, or records with an `x` and a `y`."""

    @property
    def held_out(self) -> np.ndarray: ...

    @property
    def facts(self) -> Facts: ...

    def batch(self, seed: int, step: int, size: int) -> np.ndarray: ...

    def for_tuning(self) -> "Dataset":
        """The training data alone, with as much held out again, but at most a fifth of it."""
        ...


class Example(NamedTuple):
    """All that the data decides about a model."""

    inputs: jax.ShapeDtypeStruct
    targets: jax.ShapeDtypeStruct
    outputs: int  # for text, the vocabulary
    moments: Moments = Moments()  # the inputs'
    target_moments: Moments | None = None  # if the model is trained on standardised targets

    @property
    def loss_unit(self) -> float:
        """What a compiled program's loss of 1 comes to: for a regression, the mean variance."""
        return float(np.square(self.target_moments.std).mean()) if self.target_moments else 1.0

    @staticmethod
    def of_text(context: int, vocab: int) -> "Example":
        tokens = jax.ShapeDtypeStruct((context,), np.int32)
        return Example(tokens, tokens, vocab)

    @staticmethod
    def of_arrays(facts: ArrayFacts) -> "Example":
        x = facts.get("feature_moments", StoredMoments(mean=[facts["mean"]], std=[facts["std"]]))
        y = facts.get("target_moments")
        return Example(
            jax.ShapeDtypeStruct(facts["shape"], facts["dtype"]),
            jax.ShapeDtypeStruct(facts["target_shape"], facts["target_dtype"]),
            facts["outputs"],
            Moments(tuple(x["mean"]), tuple(x["std"])),
            Moments(tuple(y["mean"]), tuple(y["std"])) if y else None,
        )


def outputs_of(facts: Facts) -> int:
    return cast(Any, facts)["vocab" if "vocab" in facts else "outputs"]


def batched(one: jax.ShapeDtypeStruct, size: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((size, *one.shape), one.dtype)


def as_arrays(examples: np.ndarray) -> Any:
    """As a compiled program takes them: records become inputs, targets and any weights."""
    if examples.dtype.names is None:
        return examples
    if WEIGHT in examples.dtype.names:
        return examples["x"], examples["y"], examples[WEIGHT]
    return examples["x"], examples[STANDARD_Y if STANDARD_Y in examples.dtype.names else "y"]
