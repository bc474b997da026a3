"""`quantize_model` and `calibrate`: the passes, on any model."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
from flax import nnx

from gfjax.errors import GfjaxError, warn_of
from gfjax.models.decoder import Decoder
from gfjax.models.staged import StagedDecoder
from gfjax.nn import Embed
from gfjax.nn.program import program_of
from gfjax.nn.set_policy import layers_of
from gfjax.policy import Policy, PolicyLike, as_policy
from gfjax.progress import Progress
from gfjax.ptq.base import ModelOnData, Options, Quantization
from gfjax.ptq.calibration import Calibration, check_rule
from gfjax.ptq.passes import OnArguments, OnWindows, run_passes, without_data
from gfjax.rounding.quantized import QuantizedArray
from gfjax.transform.calls import Argnums
from gfjax.transform.simulation import Program


class QuantizedModel(tuple[Any, Policy]):
    """The pair (params, policy), and the `arrays` that the new weights decode from."""

    arrays: Mapping[str, list[QuantizedArray]]

    @classmethod
    def of(cls, params: Any, found: Quantization) -> Self:
        model = cls((params, without_data(found.policy)))
        model.arrays = found.arrays
        return model


def quantize_model(
    function: Callable[..., Any],
    policy: PolicyLike,
    batches: Iterable[Sequence[Any]],
    *,
    rule: str | float = "max",
    weight_argnums: Argnums = 0,
    progress: bool = True,
) -> QuantizedModel:
    """Runs each pass that a policy needs: smoothing, calibration, and then GPTQ.

    GPTQ goes block by block, on what the rounded blocks before give. Nothing is changed in place.

    Args:
        function: Anything that `gf.simulate` accepts.
        policy: A `Policy`, a `Precision` or a bare format.
        batches: Tuples of the function's arguments. Use other data than you will score.
        rule: As for `gf.calibrate`.
        weight_argnums: As for `gf.simulate`.
        progress: Whether to show progress and the time left, on standard error.

    Returns:
        The pair (params, policy), which `gf.simulate` runs as the quantized model. `params` is the
        argument that holds the weights, or a copy of the module, or a tuple of several. The pair's
        `arrays` has the `codes`, `scales` and `zeros` of GPTQ's weights, by layer.

    >>> model = lambda params, x: x @ params["dense"]["kernel"]
    >>> params = {"dense": {"kernel": jnp.array([[0.4], [0.4], [7.0]])}}
    >>> q = gf.Quantizer("int4", scale="channel", rounding="gptq")
    >>> x = jnp.array([[1.0, 1.0, 0.0]])
    >>> params, policy = gf.quantize_model(model, gf.Precision(weights=q), [(params, x)])
    >>> params["dense"]["kernel"].ravel().tolist()
    [0.0, 1.0, 7.0]
    """
    policy, rule, batches = as_policy(policy), check_rule(rule), list(_checked(batches))

    def run(model: ModelOnData) -> Quantization:
        warn_of(model.plan(policy).shortfalls())
        with Progress(progress).bar("passes", 100) as advance:
            options = Options(rule, on_step=lambda done: advance(round(100 * done), ""))
            return run_passes(model, policy, options)

    is_single = all(len(batch) == 1 and np.ndim(batch[0]) for batch in batches)
    if isinstance(function, Decoder) and isinstance(function.embed, Embed) and is_single:
        windows = [row for (x,) in batches for row in np.reshape(x, (-1, np.shape(x)[-1]))]
        decoder = StagedDecoder(function, windows)
        found = run(OnWindows(decoder))
        return QuantizedModel.of(decoder.with_weights(jax.device_put(found.params)).module(), found)
    programs = [Program(function, batch, {}, weight_argnums) for batch in batches]
    first, found = programs[0], run(OnArguments(programs))
    warn_of(
        f"{path} is also looked up as a table, and the look-ups get GPTQ's values too; "
        "to keep it whole, leave its matmul out of the rule"
        for path in found.params.keys() & first.evidence.lookups.keys()
    )
    inputs = first.call.with_weights(first.inputs, found.params)
    return QuantizedModel.of(first.call.weight_arguments(inputs), found)


def _checked(batches: Iterable[Sequence[Any]]) -> Iterator[Sequence[Any]]:
    batch = None
    for batch in batches:
        if not isinstance(batch, tuple | list):
            raise GfjaxError(
                "each batch is a tuple of the function's arguments, such as (params, x); "
                f"got {type(batch).__name__}"
            )
        yield batch
    if batch is None:
        raise GfjaxError("there are no batches; give at least one tuple of arguments")


def calibrate(
    f: Callable[..., Any],
    policy: PolicyLike,
    batches: Iterable[Sequence[Any]],
    rule: str | float = "max",
    *,
    weight_argnums: Argnums = 0,
) -> Policy:
    """The policy with a number in place of each `scale="calibrated"`, layer by layer.

    The function runs in float32 on each batch. Each operand of a layer gets one scale from its own
    values, and so does each expert of a ragged dot. `uintN` gets a zero point too.
    No gradient is computed, so gradients get `scale="tensor"` instead.

    Args:
        f: Anything that `gf.simulate` accepts.
        policy: A `Policy`, a `Precision` or a bare format.
        batches: Tuples of the function's arguments. Use other data than you will score.
        rule: What the format's largest value stands for: `max`, the largest magnitude; a
            percentile of the magnitudes, such as 99.9; or `mse`, for the least squared error.
        weight_argnums: As for `gf.simulate`.

    >>> model = lambda params, x: x @ params["dense"]["kernel"]
    >>> params, x = {"dense": {"kernel": jnp.ones((2, 2))}}, jnp.array([[254.0, -3.0]])
    >>> q = gf.Quantizer("int8", scale="calibrated")
    >>> print(gf.calibrate(model, gf.Precision(activations=q), [(params, x)]).precision("dense"))
    activations=int8/scale=2
    """
    calibration = Calibration(as_policy(policy), rule)
    if not calibration.roles:
        raise GfjaxError(
            "this policy has nothing to calibrate; give a role of the forward pass a format such "
            "as gf.Quantizer('int8', scale='calibrated')"
        )
    function: Callable[..., Any] = f
    first: tuple[nnx.Module, ...] = ()
    if isinstance(f, nnx.Module) and layers_of(f):
        function, first = operator.call, (f,)
    for batch in _checked(batches):
        model = program_of(function, (*first, *batch), {}, weight_argnums)
        plan = model.plan(calibration.policy)
        jax.block_until_ready(model.run(calibration.rounders(plan), update=False))
    warn_of(plan.shortfalls())
    return calibration.finished(plan)
