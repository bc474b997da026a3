"""The sections of a config with their defaults and limits, and the options that commands share."""

import math
import numbers
import re
from collections.abc import Sequence
from typing import Annotated, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from gfjax.errors import GfjaxError, check_choice, unknown

MAX_LAYERS, MAX_STEPS = 1024, 10**8
Count = Annotated[int, Field(ge=1, lt=2**31)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Decay = Annotated[float, Field(ge=0, lt=1)]
MARGIN = 0.01  # the largest difference in the loss that does not matter
EXPORTS = ("csv", "tex", "svg", "pdf")


def _as_names(given: object) -> object:
    """One name or a list. YAML reads a name such as 2024 as a number."""
    names = given if isinstance(given, list) else [given]
    return [str(name) if isinstance(name, int | float) else name for name in names]


Columns = Annotated[list[str], BeforeValidator(_as_names)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _whole_floats_count(cls, data: dict[str, object]) -> dict[str, object]:
        """`steps: 1e3` is a thousand steps."""
        return {
            k: int(v) if isinstance(v, float) and v.is_integer() else v for k, v in data.items()
        }


class Data(Section):
    path: str | None = None
    url: str | None = None
    sha256: Annotated[str, Field(pattern="^[0-9a-fA-F]{64}$")] | None = None
    field: str | None = None  # the column that holds the text of a record; `text` by default
    dtype: str | None = None  # of the tokens in a .bin file that has no header
    bos: bool | None = None  # whether windows start with a BOS token; by default the tokenizer says
    target: Columns | None = None  # of a table
    ignore: Columns | None = None
    val_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1
    eval_tokens: Count = 16384
    eval_examples: Count | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.path is not None and self.url is not None:
            raise GfjaxError("give a path or a url, not both")
        if self.url is not None and self.sha256 is None:
            raise GfjaxError(
                "a url needs the file's sha256 beside it, so that runs can be repeated"
            )
        if self.sha256 is not None and self.path is None and self.url is None:
            raise GfjaxError("sha256 needs a path or a url to check")
        if self.target is not None and not (self.target and all(map(str.strip, self.target))):
            raise GfjaxError("target is the name of the column to predict, or a list of names")
        if self.ignore and self.target is None:
            raise GfjaxError("ignore names columns of a table, so it needs a target beside it")
        return self


class Model(Section):
    layers: Count | None = None
    width: Count | None = None
    heads: Count | None = None
    context: Count = 32
    patch: Count | None = None
    outputs: Count | None = None
    pretrained: str | None = None
    factory: str | None = None
    options: dict[str, object] | None = None  # further arguments for a factory

    @model_validator(mode="before")
    @classmethod
    def _our_transformer_by_default(cls, data: dict[str, object]) -> dict[str, object]:
        if data.get("pretrained") is None and data.get("factory") is None:
            return {"layers": 5, "width": 64, "heads": 4} | {
                k: v for k, v in data.items() if v is not None
            }
        return data

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.options is not None and self.factory is None:
            raise GfjaxError("options are a factory's arguments; add `factory`, or leave them out")
        if self.pretrained is not None:
            for key in ("factory", "layers", "width", "heads"):
                if getattr(self, key) is not None:
                    raise GfjaxError(f"a pretrained model brings its own shape; leave `{key}` out")
        elif self.factory is not None:
            if not is_function(self.factory):
                raise GfjaxError(f"a factory is written module:function; got {self.factory!r}")
        elif self.width and self.layers and self.layers > MAX_LAYERS:
            count = 12 * self.layers * self.width**2
            raise GfjaxError(
                f"{self.layers:,} layers are beyond the limit of {MAX_LAYERS:,}; their "
                f"parameters alone would take about {4 * count / 1e9:,.1f} GB of memory"
            )
        return self


# The keys that have a meaning for only one kind of data, by section.
TEXT_KEYS = {"data": {"field", "dtype", "bos", "eval_tokens"}, "model": {"context", "pretrained"}}
ARRAY_KEYS = {"data": {"eval_examples", "target", "ignore"}, "model": {"patch", "outputs"}}


def is_function(name: str) -> bool:
    """`module:function`, or the name of one that was handed over from Python."""
    return bool(re.fullmatch(r".+:\w+|<\w+ .*:.+>", name))


_OPTIMIZERS: dict[str, dict[str, float]] = {
    "adamw": {"weight_decay": 0.1, "beta1": 0.9, "beta2": 0.99, "eps": 1e-8},
    "sgd": {"weight_decay": 0.0, "momentum": 0.9},
}


def foreign_options(optimizer: object) -> list[str]:
    """The keys that only other optimizers have."""
    own = _OPTIMIZERS.get(str(optimizer), {})
    return [key for options in _OPTIMIZERS.values() for key in options if key not in own]


class Train(Section):
    steps: Annotated[int, Field(ge=1, le=MAX_STEPS)] = 200
    batch: Count = 12
    lr: Positive = 1e-3
    min_lr: NonNegative | None = None
    warmup: Annotated[int, Field(ge=0)] | None = None
    optimizer: Literal["adamw", "sgd"] = "adamw"
    weight_decay: NonNegative | None = None
    beta1: Decay | None = None
    beta2: Decay | None = None
    eps: Positive | None = None
    momentum: Decay | None = None
    loss_scale: Positive | Literal["dynamic"] | None = None
    clip: NonNegative = 1.0
    eval_every: Count | None = None
    log_every: Count | None = None
    telemetry_every: Annotated[int, Field(ge=0)] | None = None
    checkpoint_every: Count = 1000
    vmap_seeds: Annotated[int, Field(ge=2, le=1024)] | None = None
    format_lr: Positive | None = None
    tensor_cores: Annotated[bool, Field(exclude_if=bool)] = True  # stored only where it is off

    @model_validator(mode="after")
    def _floor_is_below(self) -> Self:
        if self.min_lr is not None and self.min_lr > self.lr:
            raise GfjaxError(f"min_lr, {self.min_lr:g}, is above lr, {self.lr:g}; lower it")
        return self

    @model_validator(mode="after")
    def _options_fit_the_optimizer(self) -> Self:
        for key in foreign_options(self.optimizer):
            if getattr(self, key) is not None:
                raise GfjaxError(f"{key} has no meaning for {self.optimizer}; leave it out")
        return self

    def resolved(self) -> "Train":
        """With the defaults that depend on other settings filled in."""
        derived = _OPTIMIZERS[self.optimizer] | {
            "min_lr": self.lr / 10,
            "warmup": self.steps // 20,
            "eval_every": math.ceil(self.steps / 4),
            "telemetry_every": math.ceil(self.steps / 2),
            "log_every": math.ceil(self.steps / 50),
        }
        return self.model_copy(
            update={k: v for k, v in derived.items() if getattr(self, k) is None}
        )

    def learning_rate(self, step: int) -> float:
        """A linear warm-up to `lr`, then half a cosine down to `min_lr`. Steps count from 0."""
        assert self.warmup is not None and self.min_lr is not None, "resolve the settings first"
        if step < self.warmup:
            return self.lr * (step + 1) / self.warmup
        done = (step - self.warmup) / max(self.steps - self.warmup, 1)
        return self.min_lr + (self.lr - self.min_lr) * (1 + math.cos(math.pi * done)) / 2


class Mesh(Section):
    data: Count = 1  # the devices that share each batch
    shard_params: bool = False


S = TypeVar("S", bound=Section)


def read_section(kind: type[S], data: object, name: str) -> S:
    """Validates one section. An error names the key and the fix."""
    if not isinstance(data, dict | None):
        raise GfjaxError(
            f"{name}: expected keys, such as {', '.join(kind.model_fields)}; got {data!r}"
        )
    try:
        return kind.model_validate(data or {})
    except ValidationError as failure:
        error = failure.errors()[0]
    if not error["loc"]:
        raise GfjaxError(f"{name}: {error['ctx']['error']}")
    key = error["loc"][0]
    if error["type"] in ("extra_forbidden", "invalid_key"):
        raise GfjaxError(f"{name}: {unknown('key', key, kind.model_fields)}")
    expected = error["msg"].replace("Input should", "it should")
    if key == "vmap_seeds":
        expected = "it should be how many seeds train together, from 2 to 1024"
    if key == "loss_scale":
        expected = "it should be 'dynamic' or a positive number"
    raise GfjaxError(
        f"{name}.{key}: got {error['input']!r}, but {expected[0].lower()}{expected[1:]}"
    )


def export_kinds(given: str | Sequence[str]) -> set[str]:
    words = ",".join([given] if isinstance(given, str) else given).lower().split(",")
    kinds = {"tex" if word == "latex" else word for word in map(str.strip, words) if word}
    for kind in sorted(kinds):
        check_choice("export", kind, EXPORTS)
    return kinds


def positive(name: str, given: object) -> float:
    if type(given) is bool or not (isinstance(given, numbers.Real) and 0 < float(given) < math.inf):
        raise GfjaxError(f"{name} must be a positive number, such as 0.01; got {given!r}")
    return float(given)


def read_share(option: str, given: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", str(given))
    if not match or int(match[1]) >= int(match[2]):
        raise GfjaxError(
            f"{option} is I/N, with I counted from 0 and below N, as in 0/4 to 3/4; got {given!r}"
        )
    return int(match[1]), int(match[2])
