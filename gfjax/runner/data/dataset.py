"""`Dataset`: what the runner asks of its data, be that a corpus or arrays."""

from typing import Any, NamedTuple, Protocol, cast

import jax
import numpy as np
from typing_extensions import TypedDict  # which pydantic needs, before Python 3.12

from gfjax.runner.data.corpus import CorpusFacts


class ArrayFacts(TypedDict):
    """What a run records of its arrays. Shapes are one example's, and types those of a batch."""

    source: str
    sha256: str
    shape: list[int]
    dtype: str
    mean: float  # of all of x
    std: float
    target_shape: list[int]
    target_dtype: str
    outputs: int
    train_examples: int
    held_out_examples: int
    eval_examples: int


Facts = CorpusFacts | ArrayFacts


class Dataset(Protocol):
    """Examples are the rows of one array: windows of tokens, or records with an `x` and a `y`."""

    @property
    def held_out(self) -> np.ndarray: ...

    @property
    def facts(self) -> Facts: ...

    def batch(self, seed: int, step: int, size: int) -> np.ndarray: ...


class Example(NamedTuple):
    """All that the data decides about a model."""

    inputs: jax.ShapeDtypeStruct
    targets: jax.ShapeDtypeStruct
    outputs: int  # for text, the vocabulary
    moments: tuple[float, float] = 0.0, 1.0  # the inputs' mean and standard deviation

    @staticmethod
    def of_text(context: int, vocab: int) -> "Example":
        tokens = jax.ShapeDtypeStruct((context,), np.int32)
        return Example(tokens, tokens, vocab)

    @staticmethod
    def of_arrays(facts: ArrayFacts) -> "Example":
        return Example(
            jax.ShapeDtypeStruct(facts["shape"], facts["dtype"]),
            jax.ShapeDtypeStruct(facts["target_shape"], facts["target_dtype"]),
            facts["outputs"],
            (facts["mean"], facts["std"]),
        )


def outputs_of(facts: Facts) -> int:
    return cast(Any, facts)["vocab" if "vocab" in facts else "outputs"]


def batched(one: jax.ShapeDtypeStruct, size: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((size, *one.shape), one.dtype)


def as_arrays(examples: np.ndarray) -> Any:
    """As a compiled program takes them: records become a pair of arrays."""
    return (examples["x"], examples["y"]) if examples.dtype.names else examples
