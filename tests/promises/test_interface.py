"""What a program written against a release may use. interface.txt may only grow."""

import inspect
import re
from pathlib import Path

import typer
from flax import nnx

import gfjax as gf
from gfjax.cli import app
from gfjax.data.schema import Data
from gfjax.formats.catalogue import NAMES
from gfjax.policy import syntax
from gfjax.runner.config import schema
from gfjax.runner.model.experiment import KEYS
from tests.support import ROOT

MODULES = ("ops", "nn", "optim", "analysis", "hardware", "testing", "models", "runner")
METHODS = ("Policy.golden", "Policy.per_block", "Policy.load", "Policy.precision", "Rule.matches")
FORMAT_FACTS = ("name", "bits", "largest", "smallest", "smallest_normal", "eps")
SECTIONS = {
    "data": Data,
    "model": schema.Model,
    "train": schema.Train,
    "mesh": schema.Mesh,
}


def signature(value):
    if isinstance(value, type) and issubclass(value, Exception):
        return f"({value.__base__.__name__})"
    if isinstance(value, type) and issubclass(value, nnx.Module | nnx.Variable):
        if "__init__" not in vars(value):
            return f"(as nnx.{value.__bases__[-1].__name__})"
        value = value.__init__
    parameters = [
        p.replace(annotation=p.empty, default=p.default if is_plain(p.default) else ...)
        for p in inspect.signature(value).parameters.values()
    ]
    return str(inspect.Signature(parameters))


def is_plain(default):
    return default is inspect.Parameter.empty or isinstance(
        default, str | int | float | tuple | None
    )


def names():
    for prefix, module in {"gf": gf, **{f"gf.{m}": getattr(gf, m) for m in MODULES}}.items():
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                yield f"{prefix}.{name}", value


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        for parameter in command.params:
            yield name, parameter.opts[0], parameter.default


def interface():
    yield from (f"{name}{signature(value)}" for name, value in names())
    for method in METHODS:
        owner, name = method.split(".")
        yield f"gf.{method}{signature(getattr(getattr(gf, owner), name))}"
    yield from (f"gf.Format.{fact}" for fact in FORMAT_FACTS if hasattr(gf.Format(6, 9), fact))
    yield from (f"gfjax {command} {flag} = {default}" for command, flag, default in flags())
    yield from (f"config {key}" for key in KEYS)
    for section, model in SECTIONS.items():
        yield from (f"config {section}.{k} = {f.default}" for k, f in model.model_fields.items())
    keys = (syntax.ROLE_KEYS, syntax.SCOPE_KEYS, syntax.QUANTIZER_KEYS, syntax.ACCUMULATOR_KEYS)
    yield from (f"policy key {key}" for row in (*keys, syntax.FILE_KEYS) for key in row)
    yield from (f"policy name {name}" for name in (*NAMES, *syntax.policy_names()))


def test_the_public_interface_is_the_pinned_one():
    pinned = set(Path(__file__).with_name("interface.txt").read_text().splitlines())
    assert sorted(pinned - set(interface())) == [], "a promise is broken, or a signature has grown"
    assert sorted(set(interface()) - pinned) == [], "add these promises to interface.txt"


def test_the_manual_names_every_public_name_flag_and_config_key():
    def words(page):
        return set(re.findall(r"[\w-]+", (ROOT / "docs" / page).read_text("utf-8")))

    assert {name.rpartition(".")[2] for name, _ in names()} <= words("api.md")
    assert {
        word for *row, _ in flags() for word in row if word == row[0] or word[0] == "-"
    } <= words("commands.md")
    assert {key for model in SECTIONS.values() for key in model.model_fields} <= words("configs.md")
