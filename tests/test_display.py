"""Brief reprs and notebook tables, and the full text that ids hash."""

import collections
import copy
import hashlib
import io
import json
import pickle
import pprint
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import yaml
from ruamel.yaml import YAML

import gfjax as gf
from gfjax.analysis.fisher import Sensitivities
from gfjax.analysis.instrumentation import SHARES, Telemetry
from gfjax.cli.output import print_table
from gfjax.display import full_repr
from gfjax.files import bundled
from gfjax.formats.catalogue import NAMES
from gfjax.formats.floats import Unsigned
from gfjax.formats.integer import Integer, UnsignedInteger
from gfjax.formats.tapered import Posit, Takum
from gfjax.policy import Plan
from gfjax.reports.display import shown
from gfjax.reports.training import results_table
from gfjax.results.runs import RunResults
from gfjax.results.scores import EvalResults, ScanResults, SearchResults, as_dict
from gfjax.runner.config.schema import Model
from gfjax.runner.model.sources import source_of
from gfjax.search.function import Function
from tests.support import ROOT

Q = gf.Quantizer
MARKUP = "<b>&\"'</td>"
ODD = gf.Format(5, 4, bias=3, subnormals="flush", specials="fnuz", ties="away")
SETTINGS = [
    *(ODD, Integer(8, point=6, full_range=True), UnsignedInteger(3), Posit(5)),
    *(Unsigned(5, 3, specials="nan"), gf.Codebook([-0.1, 0, 1e-30])),
    *(gf.Scale((16, 16), "e8m0", "rceil"), gf.Scale(16, "ue5m3", "mse"), gf.Scale(history=4)),
    *(Q("int8", scale=scale) for scale in ("tensor", "delayed", "learned", "calibrated")),
    *(Q("int8", scale=scale) for scale in (0.1234567, [0.5, 3])),
    *(Q(ODD.named(name)) for name in ("mine", "gf16", "e9m40")),
    Q(gf.get_format("e2m1").named("mxfp4")),
    Q("mxfp4", rounding="stochastic", random_bits=3, hadamard=16),
    Q("e4m3", overflow="saturate", gradient="clipped"),
    gf.Accumulator("gf16", chunk=8, inner="bf16", product=Q("fp16", rounding="up")),
    gf.Accumulator("fp32", chunk=4, align=0, promote=8),
    gf.Precision(accumulator=gf.Accumulator("h100", promote=32), tensor_cores=False),
    gf.Precision("gf16", gradients="e5m2", storage=Q("bf16", kahan=True), cache="int8"),
    gf.Precision(optimizer={"mu": "mxfp8"}, accumulator="a100", backward="reuse"),
    gf.Precision(input_grad=gf.Precision(), weight_grad="e4m3"),
    gf.Rule("a'b", gf.Precision(matmul="gf16"), depth=(0, 1 / 3), time=(0.5, 1), optional=True),
    *(gf.Rule("*", p) for p in (gf.Precision("mxfp4"), "mxfp4", gf.Precision())),
    *(gf.Policy(), gf.Policy.golden(), gf.Policy("gf16", gf.Rule("head", ODD))),
]


def page(value):
    return ElementTree.fromstring(value._repr_html_())


def cells(value):
    return [[cell.text or "" for cell in row] for row in page(value).iter("tr")]


def stored(folder, kind=RunResults):
    path = ROOT / "tests/promises/schema-1" / folder / "results.json"
    return kind.model_validate(json.loads(path.read_text()))


@pytest.mark.filterwarnings("ignore:.*for training")
def test_a_repr_that_is_not_cut_hides_nothing():
    names = {name: getattr(gf, name) for name in gf.__all__ if name[0].isupper()}
    names |= {kind.__name__: kind for kind in (Integer, UnsignedInteger, Posit, Takum, Unsigned)}
    named = [*map(Q, NAMES), *map(gf.get_format, NAMES), *map(gf.Policy, bundled("recipes"))]
    for value in (*SETTINGS, *named):
        assert eval(repr(value), names) == value
        assert cells(value)


def test_a_repr_leaves_defaults_out():
    policy = gf.Policy("gf16", gf.Rule("head", gf.Precision(weights=Q("int8", scale="channel"))))
    assert repr(policy) == (
        "Policy(Rule('*', 'gf16'), "
        "Rule('head', Precision(weights=Quantizer('int8', scale='channel'))))"
    )
    assert len(repr(gf.Policy.golden())) < 200
    assert repr(gf.Policy.per_block(["gf16"])) == "Policy(Rule('*', 'gf16'), blocks=1)"


def test_the_text_that_ids_hash_is_that_of_the_dataclasses_own_reprs():
    """The digest is of `repr(SETTINGS)` as it was before any repr was brief."""
    assert hashlib.sha256(full_repr(SETTINGS).encode()).hexdigest()[:16] == "a32f60f54c0f9b87"


def test_values_that_are_cut_alike_say_so_and_differ_in_full():
    one, other = (gf.Codebook([*range(50), x, *range(51, 100)]) for x in (50, 50.5))
    assert repr(one) == repr(other) and "… 84 more" in repr(one)
    assert full_repr({"format": Q(one)}) != full_repr({"format": Q(other)})


def test_thousands_of_rules_are_brief():
    rule = gf.Rule("head", "gf16")
    policy = gf.Policy(*[rule] * 4998, gf.Rule("x" * 10**5, "gf8"), gf.Rule("last", "bf16"))
    assert len(repr(policy)) < 2000 and len(policy._repr_html_()) < 10_000
    assert "4,984 more" in repr(policy) and "more characters" in repr(policy)
    assert cells(policy)[-1][0] == "last" and "30 of 5,000 rows" in policy._repr_html_()


def test_a_long_plan_is_cut_but_prints_whole():
    plan = Plan.of(gf.Policy("gf16"), [f"blocks.{i}.up" for i in range(100)])
    assert len(str(plan).splitlines()) == 101
    assert len(repr(plan).splitlines()) == 33 and "30 of 100 rows" in repr(plan)
    assert cells(plan)[1] == ["blocks.0.up", "0", "0 to 1", "gf16", ""]


def test_a_users_text_is_never_markup():
    results = stored("run")
    results.arms[MARKUP], results.finding = results.arms["fp32"], MARKUP
    values = [gf.Rule(MARKUP, "gf16"), ODD.named(MARKUP), Plan.of(gf.Policy(), [MARKUP])]
    values += [gf.compare({MARKUP: [1.0]}, {MARKUP: [2.0]}), shown(results)]
    for value in values:
        assert any("</td>" in cell for row in cells(value) for cell in row)
        assert not list(page(value).iter("b"))


def test_telemetry_is_a_table_in_running_order_unless_it_is_no_longer_numbers():
    facts = {f"{name}_share": np.float32(0.25) for name in SHARES}
    facts |= {"count": np.float32(4096), "all_zero": np.False_, "sqnr_db": np.float32(31.44)}
    found = Telemetry(up={"weights": facts, "activations": facts}, down={"outputs": facts})
    found = jax.tree.map(lambda x: x, found)
    assert isinstance(found, collections.OrderedDict)
    assert cells(found)[1] == ["up", "weights", "4,096", *["25%"] * 4, "31.4"]
    assert [row[1] for row in cells(found)] == ["role", "weights", "activations", "outputs"]
    stacked, traced = jax.tree.map(lambda x: np.stack([x, x]), found), []
    jax.eval_shape(lambda own: traced.append(repr(own)), jax.tree.map(jnp.asarray, found))
    assert stacked._repr_html_() is None
    assert repr(stacked).startswith("OrderedDict") and traced[0].startswith("OrderedDict")


def test_sensitivities_have_a_column_for_each_format():
    found = Sensitivities(up={"gf16": 1.2e-7, "e4m3": np.inf})
    assert cells(found) == [["layer", "KL gf16", "KL e4m3"], ["up", "1.2e-07", "inf"]]


def test_results_print_the_terminals_table_and_finding(capsys):
    results = stored("run")
    print_table(*results_table(results)[:3])
    head, _, *rows = capsys.readouterr().out.splitlines()
    margin = "The margin is 0.01 nats per token."
    expected = [head, *rows, "", results.finding, margin, *results.remarks]
    assert list(map(str.split, repr(shown(results)).splitlines())) == list(map(str.split, expected))


@pytest.mark.parametrize(
    ("folder", "kind", "first"),
    [
        ("eval", EvalResults, "policy"),
        ("model-search", SearchResults, "schedule"),
        ("model-search", ScanResults, "layer"),
    ],
)
def test_each_commands_results_have_their_own_table(folder, kind, first):
    results = shown(stored(folder, kind))
    assert cells(results)[0][0] == first and repr(results).startswith(first)
    assert results["finding"] in repr(results)


def test_a_thousand_arms_are_brief():
    results = stored("run")
    results.arms |= {f"arm{i}": results.arms["mixed"] for i in range(1000)}
    results.remarks, results.finding = results.remarks * 1000, results.finding * 1000
    assert len(repr(shown(results))) < 6000 and "992 more remarks" in repr(shown(results))


def ruamel_text(data, kind):
    text = io.StringIO()
    YAML(typ=kind).dump(data, text)
    return text.getvalue()


@pytest.mark.parametrize(
    "use",
    [
        *(json.dumps, pprint.pformat, jax.tree.leaves, yaml.safe_dump, yaml.dump),
        lambda results: ruamel_text(results, "safe"),
        lambda results: ruamel_text(results, "rt"),
        lambda results: pprint.pformat([results], depth=3),
        lambda results: jax.tree.map(lambda *x: x, results, jax.tree.map(str, results)),
        *(
            lambda results, twin=twin: repr(twin(results))
            for twin in (copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)))
        ),
    ],
)
def test_results_serve_a_program_as_a_plain_dict_does(use):
    results = stored("eval", EvalResults)
    assert use(shown(results)) == use(as_dict(results))


@pytest.mark.parametrize(
    "change",
    [
        lambda results: results["arms"]["mixed"]["val_loss"].append(1.0),
        lambda results: results["config"]["model"].update(width=5),
        lambda results: results.update(seeds=np.arange(2)),
        lambda results: results.clear(),
    ],
)
def test_results_that_were_changed_print_as_what_they_now_hold(change):
    change(results := shown(stored("run")))
    assert repr(results) == repr(dict(results)) and results._repr_html_() is None


def test_ids_tell_apart_values_whose_reprs_are_cut_alike(tmp_path):
    (tmp_path / "net.py").write_text("def make(book): ...")

    def ids(book):
        model = Model(factory=f"{tmp_path}/net.py:make", options={"book": book})
        target = Function(lambda w: gf.quantize(w, book) @ w, (np.ones(2, np.float32),), (), None)
        return source_of(model).identity, target.identity

    one, other = (ids(gf.Codebook([*range(50), x, *range(51, 100)])) for x in (50, 50.5))
    assert one[0] != other[0] and one[1] != other[1]
