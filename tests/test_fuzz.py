"""Whatever is typed or saved gives a result or our own error, never a traceback."""

import contextlib
import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gfjax as gf
from gfjax.data.schema import Data
from gfjax.formats.catalogue import NAMES
from gfjax.policy import Plan, syntax
from gfjax.policy.export import policy_as_data
from gfjax.policy.policy import Syntax
from gfjax.policy.yaml import inline, parse_yaml
from gfjax.runner.config.schema import Mesh, Train
from gfjax.runner.model.experiment import load_config

KEYS = [
    *syntax.ROLE_KEYS,
    *syntax.SCOPE_KEYS,
    *syntax.QUANTIZER_KEYS,
    *syntax.ACCUMULATOR_KEYS,
    *("per_block", "policy", "train", "for", "block", "rule", "history"),
]
WORDS = [
    *NAMES,
    "golden",
    "stochastic",
    "tensor",
    "delayed",
    "e8m0",
    "flush",
    "*",
    "[",
    "$x",
    "a.yaml",
]
ODD = [0, 1, -1, 2, 5, 32, 2**31, 10**30, 0.5, 1e-3, 1e308, float("nan"), float("inf"), True, None]
NAMED = st.from_regex(r" ?(e[0-9]{1,4}m[0-9]{1,4}|int[0-9]{1,4}|[gG][fF]\d{1,2})", fullmatch=True)
SCALARS = st.sampled_from(WORDS) | st.sampled_from(ODD) | st.text(max_size=6)
VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3)
    ),
    max_leaves=6,
)
POLICY = [
    {
        "compute": {
            "exp_bits": 6,
            "man_bits": 9,
            "bias": 30,
            "subnormals": "flush",
            "specials": "nan",
        }
    },
    {"layers": "blocks.*", "depth": [0, 1], "time": [0, 0.5], "optional": True, "matmul": "gf16"},
    {"weights": {"format": "e4m3", "scale": {"block": [2, 4], "format": "e8m0", "rule": "ceil"}}},
    {
        "gradients": {
            "format": "e5m2",
            "rounding": "stochastic",
            "random_bits": 4,
            "scale": "delayed",
        }
    },
    {"accumulator": {"format": "gf16", "chunk": 4, "inner": "gf20", "product": "gf16"}},
    {"per_block": ["fp16"]},
]
CONFIG = {
    "data": {"val_fraction": 0.1},
    "model": {"layers": 1, "width": 8, "heads": 2, "context": 4},
    "train": {"steps": 10, "lr": 1e-3},
    "mesh": {"data": 1},
    "seeds": [0, 1],
    "formats": {"mine": {"exp_bits": 5, "man_bits": 4}},
    "arms": {"a": "mine", "b": {"for": {"x": [1, 2]}, "policy": "gf16", "train": {"clip": "$x"}}},
}
SETTINGS = [
    f"{section}.{key}"
    for section, model in {"train": Train, "data": Data, "mesh": Mesh}.items()
    for key in model.model_fields
]
REFUSED = object()


def places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


@st.composite
def mutated(draw, valid):
    """One value replaced, so that parsing gets far before it meets the fault."""
    data = copy.deepcopy(valid)
    found = list(places(data))
    node, key = found[draw(st.integers(0, len(found) - 1))]
    node[draw(st.sampled_from([key] * 100 + KEYS)) if isinstance(node, dict) else key] = draw(
        VALUES
    )
    return data


@pytest.fixture(scope="module", autouse=True)
def _in_an_empty_folder(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("fuzz")):
        yield


def test_what_is_mutated_is_valid_to_begin_with():
    assert len(load_config(CONFIG | {"arms": CONFIG["arms"] | {"c": POLICY}}).arms) == 4


def accepted(examples, *strategies):
    """Runs a property that returns whether its input was accepted, and gives the share that was."""

    def run(check):
        outcomes = []

        @settings(max_examples=examples)
        @given(st.tuples(*strategies))
        def each(arguments):
            outcomes.append(check(*arguments))

        each()
        return sum(outcomes) / len(outcomes)

    return run


def attempt(function, *arguments):
    """Its result, or REFUSED. Only this call may refuse: an error in a later step fails a test."""
    try:
        return function(*arguments)
    except gf.GfjaxError:
        return REFUSED


def test_a_format_name_gives_a_format_that_its_own_name_gives_again():
    def check(name):
        if (fmt := attempt(gf.get_format, name)) is REFUSED:
            return False
        assert gf.get_format(fmt.name.upper()) == fmt
        return True

    assert 0.05 < accepted(300, NAMED | st.text(max_size=8) | st.sampled_from(NAMES))(check) < 1


def test_a_policy_that_is_accepted_resolves_and_reads_back():
    def resolve(data):
        policy = Syntax().policy(data)
        return policy, Plan.of(policy, ["blocks.0.up", "head"])

    def check(data):
        if (resolved := attempt(resolve, data)) is REFUSED:
            return False
        policy, plan = resolved
        plan.rounders(0.0)
        _, again = resolve(parse_yaml(inline(policy_as_data(policy))))
        assert again.layers == plan.layers
        return True

    assert check(POLICY)
    assert 0 < accepted(400, mutated(POLICY) | VALUES)(check) < 1


def test_a_config_that_is_accepted_reads_back_from_what_is_stored():
    def check(config):
        if (loaded := attempt(load_config, config)) is REFUSED:
            return False
        stored = loaded.as_data()
        assert load_config(json.loads(json.dumps(stored, allow_nan=False))).as_data() == stored
        return True

    assert check(CONFIG)
    assert 0 < accepted(250, mutated(CONFIG))(check) < 1


def test_an_override_applies_or_is_refused():
    def check(key, value):
        if (loaded := attempt(load_config, CONFIG, [f"{key}={value}"])) is REFUSED:
            return False
        assert loaded.arms
        return True

    known = [*SETTINGS, "arms", "arms.a", "arms.a.train", "arms.b.for.x", "seeds", "formats.b"]
    keys = st.sampled_from(known) | st.text("a.=rms", max_size=8)
    junk = st.text("{}[]:,&*!|>'\"%@`#-? \t\na1_.e\\\0", max_size=10)
    assert load_config(CONFIG, ["train.steps=7"]).arms["a"].train.steps == 7
    assert accepted(250, keys, VALUES.map(lambda value: json.dumps(value)) | junk)(check) < 1
    plausible = st.sampled_from(["1", "2", "0.5", "true", "null"])  # junk is seldom accepted
    assert 0.1 < accepted(60, st.sampled_from(SETTINGS), plausible)(check) < 1


def test_damaged_yaml_is_read_or_refused():
    text = (
        "%YAML 1.2\n---\nbase: &b {lr: 1e-3, n: 2_000}\nx:\n  <<: *b\n  t: !!int 0x1F\n"
        + json.dumps("s")
    )
    text += ': |\n  two\n  lines\nlist:\n  - "\\u00e9"\n  - [1, .inf]\n'

    def check(start, length, junk):
        start %= len(text)
        damaged = text[:start] + junk + text[start + length :]
        data = attempt(parse_yaml, damaged)
        return data is not REFUSED and bool(json.dumps(data))

    junk = st.text("{}[]:,&*!|<>'\"%@#-? \t\n\ra1_.e\\\x85\ufeff", max_size=5)
    assert parse_yaml(text)["x"] == {"lr": 1e-3, "n": 2000, "t": 31}
    assert 0.05 < accepted(300, st.integers(0, 400), st.integers(0, 6), junk)(check) < 1


def test_an_unknown_yaml_version_is_refused():
    with pytest.raises(gf.GfjaxError, match="remove that line"):
        parse_yaml("%YAML 1.12\n---\na: 1\n")


@pytest.mark.exhaustive
def test_what_is_too_large_is_refused_with_its_limit(tmp_path):
    (tmp_path / "0.yaml").write_text(json.dumps(["gf16"] * 50))
    for level in range(1, 9):
        (tmp_path / f"{level}.yaml").write_text(json.dumps([f"{level - 1}.yaml"] * 50))
    (tmp_path / "long.yaml").write_text("# padding\n" * 300_000)
    (tmp_path / "deep.yaml").write_text("[" * 100_000)
    cyclic = {"arms": {}}
    cyclic["arms"]["a"] = cyclic
    for config, message in [
        ({"arms": {"a": str(tmp_path / "8.yaml")}}, "more than 5,000 rules"),
        (tmp_path / "long.yaml", "larger than 2 MB"),
        (tmp_path / "deep.yaml", "more than 50 deep"),
        (cyclic, "more than 50 deep"),
    ]:
        with pytest.raises(gf.GfjaxError, match=message):
            load_config(config)
