"""Where an experiment's model comes from: our transformer, a checkpoint, or the user's factory."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from pathlib import Path

import jax
from flax import nnx

from gfjax.data.dataset import Example
from gfjax.display import counted, full_repr
from gfjax.errors import GfjaxError, located
from gfjax.files import as_path
from gfjax.models import Transformer
from gfjax.models.pretrained import Checkpoint
from gfjax.models.vision import VisionConfig, VisionTransformer
from gfjax.nn.attention import check_heads
from gfjax.runner.config.schema import TEXT_KEYS, Model
from gfjax.runner.model.calling import add_arguments, takes_streams
from gfjax.runner.model.functions import UserFunction, anchored_function, load_function


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """Each command makes its own, unless no file has any bearing on the model."""

    identity: str  # for a factory it covers only some source files, and is no part of a run's id
    build: Callable[[Example, int | jax.Array], nnx.Module]  # with a seed, or its key
    description: str
    checkpoint: Checkpoint | None = None
    factory: UserFunction | None = None

    @property
    def is_factory(self) -> bool:
        return self.factory is not None

    def module_hashes(self) -> dict[str, str]:
        return self.factory.project.hashes() if self.factory and self.factory.project else {}


def source_of(model: Model, *, on_text: bool = True) -> Source:
    if model.pretrained is not None:
        with located("model.pretrained"):
            return _pretrained(model, Checkpoint(model.pretrained))
    if model.factory is not None:
        with located("model.factory"):
            return _factory(model, load_function(model.factory), on_text)
    with located("model"):
        return _built_in(model, on_text)


@functools.cache
def _built_in(model: Model, on_text: bool) -> Source:
    assert model.layers and model.width and model.heads  # our own models have defaults
    check_heads(model.width, model.heads, rope=on_text)
    sizes = model.model_dump(exclude_none=True, exclude=None if on_text else {"context", "outputs"})

    def build(example: Example, seed: int | jax.Array) -> nnx.Module:
        if on_text:
            return Transformer(vocab=example.outputs, **sizes, rngs=nnx.Rngs(seed))
        with located("model"):
            config = VisionConfig.of(
                example.inputs.shape, example.outputs, example.moments, **sizes
            )
        return VisionTransformer(config, nnx.Rngs(seed))

    kind = "" if on_text else "vision "
    shape = f"{counted(model.layers, 'block')}, width {model.width}, {counted(model.heads, 'head')}"
    return Source(f"{kind}{sizes!r}", build, f"a {kind}transformer of {shape}")


def anchored(model: Model, folder: Path) -> Model:
    """With whole paths for a checkpoint or a factory that lies beside the config, or here."""
    if model.pretrained and (local := folder / as_path(model.pretrained)).is_dir():
        return model.model_copy(update={"pretrained": str(local.absolute())})
    if model.factory is None:
        return model
    return model.model_copy(update={"factory": anchored_function(model.factory, folder)})


def _pretrained(model: Model, checkpoint: Checkpoint) -> Source:
    if model.context > checkpoint.decoder_config.context:
        raise GfjaxError(
            f"its longest context is {checkpoint.decoder_config.context}; lower model.context"
        )
    identity = checkpoint.sha256

    def build(example: Example, seed: int | jax.Array) -> nnx.Module:
        built = checkpoint.model()
        if Checkpoint(checkpoint.name).sha256 != identity:
            raise GfjaxError(f"{checkpoint.name} changed while the command ran; repeat the command")
        return built

    return Source(identity, build, checkpoint.name, checkpoint)


def _factory(model: Model, factory: UserFunction, on_text: bool) -> Source:
    without = {"factory", "options", "outputs", *(() if on_text else TEXT_KEYS["model"])}
    given = model.model_dump(exclude_none=True, exclude=without) | (model.options or {})
    name = factory.name
    try:
        signature = inspect.signature(_constructor(factory.call))
    except ValueError as error:
        raise GfjaxError(f"{name}: {error}; correct its arguments") from None
    takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    offers = ("vocab", "context", "rngs") if on_text else ("shape", "outputs", "rngs")
    taken = {"shape", "outputs"} & {*(model.options or ()), *getattr(factory.call, "keywords", ())}
    if taken and not on_text:
        raise GfjaxError(
            f"`{min(taken)}` comes from the data, so do not pass it to the factory. "
            "model.outputs sets the number of outputs"
        )

    def arguments(example: Example, rngs: nnx.Rngs | None) -> dict[str, object]:
        sizes = {"shape": example.inputs.shape, "outputs": example.outputs}
        offered = given | ({"vocab": example.outputs} if on_text else sizes) | {"rngs": rngs}
        optional = () if takes_any else set(offers) - signature.parameters.keys()
        return {key: value for key, value in offered.items() if key not in optional}

    try:
        signature.bind(**arguments(Example.of_text(1, 1), None))
    except TypeError as error:
        raise GfjaxError(
            f"{name}: {error}. A factory may take {offers[0]}, {offers[1]} and rngs, and gets any "
            "other argument from model.options"
        ) from None

    def build(example: Example, seed: int | jax.Array) -> nnx.Module:
        rngs = nnx.Rngs(seed)
        with factory.importing():
            built = factory.call(**arguments(example, rngs))
        if not isinstance(built, nnx.Module):
            raise GfjaxError(
                f"model.factory: {name} must return an NNX module, not {type(built).__name__}"
            )
        # The ids of runs on arrays hash even the streams that no layer takes.
        add_arguments(built, None if on_text and not takes_streams(built) else rngs)
        return built

    identity = full_repr((factory.sources, name, sorted(given.items())))
    return Source(identity, build, f"the model from {name}()", factory=factory)


def _constructor(function: Callable[..., object]) -> Callable[..., object]:
    """What has the factory's true signature. An NNX class shows that of its metaclass."""
    if isinstance(function, functools.partial):
        return functools.partial(_constructor(function.func), *function.args, **function.keywords)
    if isinstance(function, type):
        return functools.partial(inspect.getattr_static(function, "__init__"), None)
    return function
