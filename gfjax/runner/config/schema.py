"""The sections of a config with their defaults and limits, and the options that commands share."""

import math
import numbers
import re
from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from gfjax.errors import GfjaxError, check_choice
from gfjax.sections import Count, Section

MAX_LAYERS, MAX_STEPS = 1024, 10**8
TABLE_LAYERS = 2  # the built-in model's default for a table
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Decay = Annotated[float, Field(ge=0, lt=1)]
EXPORTS = ("csv", "tex", "svg", "pdf")


class Model(Section):
    layers: Count | None = None
    width: Count | None = None
    heads: Count | None = None
    context: Count = 32
    init_std: Positive | None = None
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
            if self.init_std is not None:
                raise GfjaxError("a pretrained model brings its own weights; leave `init_std` out")
        elif self.factory is not None:
            if not is_function(self.factory):
                raise GfjaxError(f"a factory is written module:function; got {self.factory!r}")
        elif self.layers and self.layers > MAX_LAYERS:
            raise GfjaxError(f"{self.layers:,} layers are beyond the limit of {MAX_LAYERS:,}")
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
    loss_scale: Positive | Literal["dynamic"] | None = Field(
        default=None, description="'dynamic' or a positive number"
    )
    clip: NonNegative = 1.0
    eval_every: Count | None = None
    log_every: Count | None = None
    telemetry_every: Annotated[int, Field(ge=0)] | None = None
    checkpoint_every: Count = 1000
    vmap_seeds: int | None = Field(
        default=None, ge=2, le=1024, description="how many seeds train together, from 2 to 1024"
    )
    format_lr: Positive | None = None
    tensor_cores: Annotated[bool, Field(exclude_if=bool)] = True  # stored only where it is off

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if self.min_lr is not None and self.min_lr > self.lr:
            raise GfjaxError(f"min_lr, {self.min_lr:g}, is above lr, {self.lr:g}; lower it")
        for key in foreign_options(self.optimizer):
            if getattr(self, key) is not None:
                raise GfjaxError(f"{key} has no meaning for {self.optimizer}; leave it out")
        return self

    def for_table(self, rows: int) -> "Train":
        """With a table's defaults. About 50 passes learn it, and more would learn it by heart."""
        steps = min(max(round(0.8 * rows), 100), 2000)
        suited = {"steps": steps, "batch": 64, "min_lr": 0.0}
        return self.model_copy(
            update={k: v for k, v in suited.items() if k not in self.model_fields_set}
        )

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
