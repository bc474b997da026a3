"""`generate`, against the whole prefix run again for each token."""

import logging

import jax
import numpy as np
import pytest
from flax import nnx
from scipy import special, stats

import gfjax as gf
from tests.checkpoints import CONTEXT, reference_logits, write_checkpoint, write_gemma3

PROMPTS = np.random.default_rng(1).integers(0, 40, (8, 5))
STEPS = CONTEXT - 5
whole_pass = jax.jit(lambda model, tokens: model(tokens))


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("gpt2"), "gpt2")
    return gf.models.load_pretrained(folder)


def assert_each_token_is_the_likeliest_after_its_prefix(model, tokens):
    """The model is causal, so one pass gives the logits of every prefix."""
    logits = whole_pass(model, tokens)
    np.testing.assert_array_equal(tokens[:, :5], PROMPTS)
    np.testing.assert_array_equal(tokens[:, 5:], np.argmax(logits, -1)[:, 4:-1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "period", [pytest.param(5, marks=pytest.mark.sample), pytest.param(3, marks=pytest.mark.peers)]
)
def test_a_cache_changes_no_token_beyond_the_window_and_its_role_rounds_it(period, tmp_path):
    """With a period of 3 there are two kinds of block, which take twice as long to compile."""
    folder, _ = write_gemma3(tmp_path, sliding_window_pattern=period)
    model, found = gf.models.load_pretrained(folder), []
    for cache in ("fp16", "e2m1"):  # they share their compiled code
        gf.nn.set_policy(model, gf.Precision(cache=cache))
        found.append(np.asarray(gf.models.generate(model, PROMPTS, STEPS)))
        assert_each_token_is_the_likeliest_after_its_prefix(model, found[-1])
    assert (found[0] != found[1]).any()


def test_learned_positions_go_on_from_the_prompt(gpt2):
    tokens = np.asarray(gf.models.generate(gpt2, PROMPTS, STEPS))
    expected = [reference_logits("gpt2", row).argmax(-1)[4:-1] for row in tokens]
    np.testing.assert_array_equal(tokens[:, 5:], expected)


def test_more_steps_compile_nothing(gpt2, caplog):
    def compilations(steps, prompts=PROMPTS):
        caplog.clear()
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            assert gf.models.generate(gpt2, prompts, steps).shape[-1] == prompts.shape[-1] + steps
        return sum("Compiling" in record.getMessage() for record in caplog.records)

    compilations(2)
    assert [compilations(steps) for steps in (0, 3, 11, STEPS)] == [0] * 4
    assert compilations(1, PROMPTS[0, :2]) > 0


def test_with_a_key_each_step_draws_from_its_own_softmax(gpt2):
    """A draw's place in its distribution is uniform, and unrelated to that of the one before."""
    keys = jax.random.key(0), jax.random.key(1), jax.random.key(0)
    first, second, again = (np.asarray(gf.models.generate(gpt2, PROMPTS, STEPS, k)) for k in keys)
    assert (first == again).all() and (first != second).any()
    rng, places = np.random.default_rng(0), []
    for row in (*first, *second):
        p = special.softmax(reference_logits("gpt2", row)[4:-1], -1)
        own = p[np.arange(STEPS), row[5:]]
        places.append((p * (p > own[:, None])).sum(-1) + rng.random(STEPS) * own)
    places = np.array(places)
    assert stats.kstest(places.ravel(), "uniform").pvalue > 0.001
    assert stats.pearsonr(places[:, 1:].ravel(), places[:, :-1].ravel()).pvalue > 0.001


def test_logits_that_are_not_finite_give_no_tokens(gpt2):
    model = nnx.clone(gpt2)
    model.positions.embedding[...] = model.positions.embedding[...].at[6].set(np.nan)
    with pytest.raises(gf.GfjaxError, match="new token 3 are Inf or NaN"):
        gf.models.generate(model, PROMPTS, 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2], 31), "2 tokens and 31 more do not fit the model's context of 32"),
        (([1, 40], 1), "tokens are 0 to 39; the prompt has 40"),
        (([-1], 1), "the prompt has -1"),
        (([2**32 + 1], 1), "the prompt has 4294967297"),
        (([], 1), "not empty"),
        (([[[1]]], 1), r"got shape \(1, 1, 1\)"),
        (([[1], [1, 2]], 1), "one length"),
        (([1.0], 1), "must be integers"),
        (("To be", 1), "use gf.models.tokenize"),
        (([1], -1), "steps must be a whole number"),
        (([1], 1, 0), "key must be one key"),
    ],
)
def test_bad_input_is_refused(gpt2, arguments, message):
    with pytest.raises(gf.GfjaxError, match=message):
        gf.models.generate(gpt2, *arguments)


def test_so_are_other_models_and_a_call_under_jit(gpt2):
    with pytest.raises(gf.GfjaxError, match="got Linear"):
        gf.models.generate(gpt2.blocks[0].mlp.up, [1], 1)
    with pytest.raises(gf.GfjaxError, match="outside jit"):
        jax.jit(lambda tokens: gf.models.generate(gpt2, tokens, 1))(PROMPTS)
