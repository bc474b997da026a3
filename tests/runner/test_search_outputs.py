"""Searches and scans of functions that return other things than bare logits."""

import collections

import jax.numpy as jnp
import numpy as np
import pytest

import gfjax as gf
from gfjax.analysis.probes import kl_divergence
from tests.support import normal

PARAMS = {name: {"kernel": normal(i, 16, 16) / 4} for i, name in enumerate(("body", "pool", "aux"))}
X, *OTHERS = normal(9, 4, 128, 16)
HELD_OUT = [(PARAMS, x) for x in OTHERS]
OPTIONS = {"args": (PARAMS, X), "formats": "e5m2,gf16", "progress": False}


def encoder(params, x):
    states = jnp.tanh(x @ params["body"]["kernel"])
    pooled, aux = (states @ params[name]["kernel"] for name in ("pool", "aux"))
    return {"pooled": pooled, "others": (aux, None), "count": jnp.int32(3)}


def cosine_distance(reference, result):
    a, b = (np.asarray(each["pooled"], float) for each in (reference, result))
    return 1 - (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def changed_labels(reference, result):
    return reference["pooled"].argmax(1) != result["pooled"].argmax(1)


def rounded(layer):
    return gf.simulate(encoder, gf.Rule(layer, gf.Precision(matmul="e5m2")))(PARAMS, X)


def test_the_users_measure_is_the_budget_on_unseen_inputs(tmp_path):
    options = OPTIONS | {"held_out": HELD_OUT, "max_damage": 1e-4}
    found = gf.runner.search(encoder, tmp_path, damage=cosine_distance, **options)
    assert found["schedule"] == {"body": "gf16", "pool": "gf16", "aux": "e5m2"}
    low = gf.simulate(encoder, gf.Policy.load(tmp_path / "policy.yaml"))
    expected = [cosine_distance(encoder(*each), low(*each)).mean() for each in HELD_OUT]
    assert found["values"] == pytest.approx(expected, rel=1e-3)
    assert found["met"] and found["damage"] < found["bound"] <= 1e-4
    rows = {row["arm"]: row["damage"] for row in gf.runner.table(tmp_path)}
    assert rows["gf16"] < 1e-4 < rows["e5m2"]

    def of_the_other_head(reference, result):
        return cosine_distance(*({"pooled": each["others"][0]} for each in (reference, result)))

    again = gf.runner.search(encoder, tmp_path, damage=of_the_other_head, **options)
    assert again["schedule"] == {"body": "gf16", "pool": "e5m2", "aux": "gf16"}


def test_a_measure_that_counts_judges_schedules_and_a_smooth_one_ranks_the_layers(tmp_path):
    options = OPTIONS | {"damage": changed_labels}
    found = gf.runner.search(encoder, tmp_path / "a", max_damage=0.02, **options)
    assert "squared relative error" in found["sensitivity"]["measure"]
    changed = float(changed_labels(encoder(PARAMS, X), rounded("*")).mean())
    assert found["met"] and found["damage"] <= 0.02 < found["arms"]["e5m2"]["damage"] == changed

    scan = gf.runner.sensitivity(encoder, tmp_path / "b", roles=["matmul"], **options)
    damage = scan["sensitivity"]["roles"]["matmul"]["damage"]
    assert damage["body"][0] == changed_labels(encoder(PARAMS, X), rounded("body")).mean() > 0
    assert damage["aux"] == [0, 0]


def test_with_no_measure_any_result_has_its_squared_relative_error(tmp_path):
    scan = gf.runner.sensitivity(encoder, tmp_path, roles=["matmul"], **OPTIONS)["sensitivity"]
    db = gf.compare(encoder(PARAMS, X)["pooled"], rounded("pool")["pooled"]).sqnr_db
    of_two_arrays = 10 ** (-db / 10) / 2
    assert scan["roles"]["matmul"]["damage"]["pool"][0] == pytest.approx(of_two_arrays, rel=1e-3)


@pytest.mark.parametrize("named", [dict, collections.namedtuple("Output", "aux logits loss")])
def test_logits_and_a_loss_are_found_by_name(named, tmp_path):
    def model(params, x):
        out = encoder(params, x)
        return named(aux=out["others"], logits=out["pooled"], loss=out["pooled"].var())

    exact, low = encoder(PARAMS, X)["pooled"], rounded("*")["pooled"]
    found = gf.runner.search(model, tmp_path, max_kl=1, scan="gradient", **OPTIONS)
    assert found["kl"] == pytest.approx(kl_divergence(exact, low).mean(), rel=1e-3)
    if named is dict:
        found = gf.runner.search(model, tmp_path, max_loss=1, **OPTIONS)
        assert found["loss"] == pytest.approx(abs(float(exact.var() - low.var())), rel=1e-2)
        kl = gf.analysis.sensitivity(model, ["e5m2"])(PARAMS, X)["pool"]["e5m2"]
        assert kl == pytest.approx(kl_divergence(exact, rounded("pool")["pooled"]).mean(), rel=0.3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_kl": 1}, "returns a dict of count, others, pooled.*pass `damage="),
        ({"max_kl": 1, "damage": cosine_distance}, "is `max_damage=`, not `max_kl=`"),
        ({"max_damage": 1, "damage": "cosine"}, "give a function of two results"),
        ({"max_damage": 1, "damage": lambda a, b: 1 - cosine_distance(a, b)}, "gives 1 for two"),
        ({"max_damage": 1, "damage": lambda a, b: None}, "must return a number"),
        ({"max_damage": 1, "scan": "gradient"}, "gives a KL alone"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(options, message, tmp_path):
    with pytest.raises(gf.GfjaxError, match=message):
        gf.runner.search(encoder, tmp_path, **OPTIONS, **options)
    assert not list(tmp_path.iterdir())
