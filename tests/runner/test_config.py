import json

import pytest

import gfjax as gf
from gfjax.files import bundled
from gfjax.runner.config.schema import Train
from gfjax.runner.model.experiment import load_config
from gfjax.runner.store.runs import run_ids

TEXT = """
data: {path: corpus.txt}
train: {steps: 1e3, lr: 1e-3}
formats: {mac16: {exp_bits: 6, man_bits: 9, bias: 35}}
arms:
  no: fp32
  lr0.5: {policy: mac16, train: {lr: 5e-4, steps: 2_000}}
  1e3: golden
"""


@pytest.fixture
def config(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "c.yaml").write_text(TEXT)
    return tmp_path / "in" / "c.yaml"


def test_numbers_are_numbers_names_are_text_and_arms_have_their_own_settings(config):
    experiment = load_config(config)
    assert list(experiment.arms) == ["no", "lr0.5", "1e3"]
    trains = [arm.train for arm in experiment.arms.values()]
    assert [(t.lr, t.steps, t.warmup) for t in trains[:2]] == [(1e-3, 1000, 50), (5e-4, 2000, 100)]
    assert str(experiment.arms["lr0.5"].plan.policy.precision("head")) == "mac16"


def test_a_path_starts_from_the_config_or_on_the_command_line_from_here(
    config, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p.yaml").write_text("bf16")
    assert load_config(config).data.path == str(tmp_path / "in" / "corpus.txt")
    changed = load_config(config, ["data.path=a #1: b.txt", "arms.new=p.yaml"])
    assert changed.data.path == str(tmp_path / "a #1: b.txt")
    assert changed.arms["new"].plan.policy == gf.Policy("bf16")


def test_overrides_set_add_and_remove(config):
    changes = ["seeds=[4, 7]", "arms.lr0.5.train.lr=1e-2", "arms.no.train.batch=2", "arms.1e3=null"]
    experiment = load_config(config, [*changes, "model.layers=2"])
    assert (experiment.seeds, experiment.model.layers) == ((4, 7), 2)
    assert [(arm.train.lr, arm.train.batch) for arm in experiment.arms.values()] == [
        (1e-3, 2),
        (1e-2, 12),
    ]


def test_another_corpus_replaces_a_url_and_its_checksum():
    data = load_config("shakespeare", ["data.path=mine.txt"]).data
    assert (data.url, data.sha256) == (None, None)


def ids(experiment, sha256="x"):
    data = {"sha256": sha256, "train_tokens": 9, "eval_tokens": 1, "vocab": 64}
    return [run_ids(experiment, data, arm)[0] for arm in experiment.arms.values()]


def test_the_resolved_config_reads_back_as_the_same_runs(config, tmp_path):
    experiment = load_config(config, ["train.lr=1e-5"])
    (tmp_path / "again.yaml").write_text(json.dumps(experiment.as_data()))
    again = load_config(tmp_path / "again.yaml")
    assert (again.as_data(), ids(again)) == (experiment.as_data(), ids(experiment))


def test_a_runs_id_changes_with_all_that_determines_it_and_nothing_else():
    def id_with(*overrides):
        return ids(load_config({"arms": {"a": "gf16"}}, overrides))[0]

    same = ["train.checkpoint_every=7", "train.log_every=3", "arms={b: {compute: e6m9}}", "seeds=9"]
    assert {id_with(change) for change in same} == {id_with()}
    different = [
        *(
            f"train.{key}=0.0002"
            for key in ["lr", "min_lr", "weight_decay", "beta1", "beta2", "eps", "clip"]
        ),
        *(f"train.{key}=3" for key in ["steps", "batch", "warmup", "eval_every"]),
        *(f"model.{key}=8" for key in ["layers", "width", "heads", "context"]),
        *(
            f"arms.a={{format: gf16, {o}}}"
            for o in ("rounding: up", "overflow: saturate", "gradient: clipped")
        ),
        "model.init_std=0.1",
        "arms.a={matmul: gf16}",
        "arms.a={compute: gf16, time: [0, 0.5]}",
        "arms.a={compute: gf16, time: [0, 0.6]}",
        "arms.a={exp_bits: 6, man_bits: 9, bias: 30}",
    ]
    other_data = ids(load_config({"arms": {"a": "gf16"}}), "y")[0]
    assert len({id_with(), other_data, *map(id_with, different)}) == len(different) + 2


@pytest.mark.parametrize(("given", "std"), [({}, 0.02), ({"init_std": 0.1}, 0.1)])
def test_the_initial_weights_have_the_deviation_that_the_config_gives(given, std):
    model = {"layers": 2, "width": 32, "heads": 2} | given
    params = (
        load_config({"model": model, "arms": {"a": "gf16"}})
        .architecture(64)
        .initial_weights(0)
        .params
    )
    found = {path.split(".")[-2]: float(x.std()) for path, x in params.items()}
    expected = dict.fromkeys(("embed", "qkv", "up", "head"), std) | {
        "out": std / 2,
        "down": std / 2,
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=0.1)


def test_the_learning_rate_is_optaxs_warmup_and_cosine():
    import optax

    train = Train(steps=100, lr=0.5, warmup=10).resolved()
    cosine = optax.cosine_decay_schedule(0.5, 90, alpha=0.1)
    expected = [0.05 * (i + 1) for i in range(10)] + [float(cosine(i)) for i in range(90)]
    assert [train.learning_rate(i) for i in range(100)] == pytest.approx(expected, rel=1e-5)


def test_bundled_configs_load_and_quickstart_uses_the_whole_golden_schedule():
    experiments = {name: load_config(name) for name in bundled()}
    assert {"quickstart", "shakespeare"} <= set(experiments)
    quickstart = experiments["quickstart"]
    assert len(quickstart.seeds) >= 3
    whole = {name: gf.Precision(name, storage=name) for name in ("fp16", "gf16", "bf16")}
    used = {k: {row[0] for row in arm.plan.layers.values()} for k, arm in quickstart.arms.items()}
    assert all(used[name] == {precision} for name, precision in whole.items())
    golden = load_config("quickstart", ["arms.golden=golden"]).arms["golden"].plan.layers
    for path, (precision,) in quickstart.arms["golden"].plan.layers.items():
        assert precision == whole[str(golden[path][0])]
    assert used["golden"] == set(whole.values())


def test_a_typed_checksum_and_a_name_with_a_tilde_are_kept():
    data = load_config("shakespeare", [f"data.sha256={'0' * 64}", "data.path=~notes.txt"]).data
    assert data.sha256 == "0" * 64 and data.path.endswith("/~notes.txt")
