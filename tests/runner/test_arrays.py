"""Arrays as people save them: what is read, what is refused, and how they are split."""

import functools
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import gfjax as gf
from gfjax.data.arrays import Arrays, read_arrays
from gfjax.data.kinds import File
from gfjax.data.schema import Data
from gfjax.runner.model.experiment import load_config
from gfjax.runner.training.worker import prepare

X = np.random.default_rng(0).integers(0, 256, (60, 4, 4)).astype(np.float32)
Y = np.arange(60) % 3


def changed(array, row, value):
    array = array.astype(np.result_type(array, np.array(value)))
    array[row] = value
    return array


def saved(folder, **arrays):
    np.savez(
        folder / "set.npz",
        **{k: v for k, v in ({"x": X, "y": Y} | arrays).items() if v is not None},
    )
    return str(folder / "set.npz")


def read(path, task="classify", outputs=None, **data):
    return Arrays(Data(path=str(path), **data), task, outputs)


def same(first, second):
    facts = first.facts | {"source": ""} == second.facts | {"source": ""}
    batches = (each.batch(1, 2, 16).tobytes() + each.held_out.tobytes() for each in (first, second))
    return facts and len(set(batches)) == 1


@pytest.mark.parametrize(
    "arrays",
    [
        {"x": X.astype(np.uint8)},
        {"x": X.astype(np.int64)},
        {"x": np.asfortranarray(X.astype(">f8"))},
        {"y": Y[:, None]},
        {"y": Y.astype(np.float32)},
        {"y": np.eye(3)[Y]},
        {"y": np.eye(3, dtype=bool)[Y]},
        {"names": np.array([{"a pickle": "that is never loaded"}])},
    ],
)
def test_the_same_examples_in_any_form_are_the_same_data(tmp_path, arrays):
    clean = read(saved(tmp_path))
    assert same(read(saved(tmp_path, **arrays)), clean)
    assert not same(read(saved(tmp_path, x=changed(X, 59, 0.5))), clean)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_large_arrays_stay_on_disk_and_leave_nothing_in_the_cache(tmp_path, monkeypatch, save):
    clean = read(saved(tmp_path))
    monkeypatch.setattr("gfjax.data.arrays.IN_MEMORY", 0)
    monkeypatch.setenv("GFJAX_CACHE", str(tmp_path / "cache"))
    save(tmp_path / "large.npz", x=X, y=Y)
    assert isinstance(read_arrays(File(tmp_path / "large.npz"))["x"], np.memmap)
    assert same(read(tmp_path / "large.npz"), clean)
    assert not list((tmp_path / "cache").iterdir())


def test_a_folder_of_npy_files_is_the_same_data(tmp_path):
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", Y)
    assert same(read(tmp_path), read(saved(tmp_path)))


@pytest.mark.parametrize("labels", [np.arange(400) // 40, np.arange(400) % 10])
def test_every_row_is_either_trained_on_or_held_out_in_any_order_of_classes(tmp_path, labels):
    arrays = read(saved(tmp_path, x=np.arange(400.0), y=labels))
    batch = arrays.batch(0, 0, 9000)
    trained, held = set(batch["x"].ravel()), set(arrays.held_out["x"].ravel())
    assert (len(trained), len(held), len(trained | held)) == (360, 40, 400)
    assert np.array_equal(batch["y"], labels[batch["x"].ravel().astype(int)])
    assert len(set(arrays.held_out["y"])) >= 9
    assert len(set(arrays.held_out["y"][:12])) >= 6  # which is all that a gradient's probe reads


def test_a_split_of_ones_own_is_kept_and_may_be_sampled(tmp_path):
    path = saved(tmp_path, x_val=-1 - X[:9], y_val=Y[:9])
    arrays = read(path)
    assert np.array_equal(*(np.unique(x, axis=0) for x in (arrays.held_out["x"], -1 - X[:9])))
    assert (
        len(np.unique(arrays.batch(0, 0, 2000)["x"], axis=0))
        == arrays.facts["train_examples"]
        == 60
    )
    assert (arrays.facts["mean"], arrays.facts["std"]) == pytest.approx((X.mean(), X.std()), 1e-3)
    assert len(read(path, eval_examples=4).held_out) == 4
    with pytest.raises(gf.GfjaxError, match=r"leave data\.val_fraction out"):
        read(path, val_fraction=0.5)
    with pytest.warns(UserWarning, match="does not read x_test"):
        read(saved(tmp_path, x_test=X))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": changed(X, 17, np.nan)}, "row 17 of x holds nan"),
        ({"x": changed(X, 17, 1e300)}, r"row 17 of x holds 1e\+300.*finite float32"),
        ({"y": changed(Y, 17, np.nan)}, "row 17 of y holds nan"),
        ({"y": changed(Y, 17, -1)}, "row 17 of y holds -1, and labels go from 0"),
        ({"y": changed(Y, 17, 10**9)}, "row 17 of y holds 1000000000"),
        ({"y": changed(Y, 17, 255)}, "row 17 of y holds the label 255, but only 4 classes"),
        ({"y": changed(Y, 17, 0.5)}, r"row 17 of y holds 0\.5.*regress"),
        ({"y": changed(np.eye(3)[Y], 17, 1 / 3)}, "row 17 of y is not one-hot"),
        ({"y": 0 * Y}, "two classes"),
        ({"y": Y.astype(str)}, "y holds <U.*return_inverse"),
        ({"y": Y.astype(object)}, "y is not an array of numbers.*no pickle"),
        ({"y": Y[:50]}, "x has 60 rows and y has 50"),
        ({"y": None, "labels": Y}, r"no array `y` \(it has labels, x\)"),
        ({"x": X[:0], "y": Y[:0]}, "a row for each example"),
        ({"x": X[:3], "y": Y[:3]}, "holds out 0"),
        ({"x_val": X}, "no array `y_val`"),
        ({"X_valid": X, "y_valid": Y}, "not read X_valid or y_valid.*name it x_val and y_val"),
        ({"x_val": X[:, :2], "y_val": Y}, r"a row of x_val has the shape \(2, 4\)"),
        ({"x_val": changed(X, 17, np.inf), "y_val": Y}, "row 17 of x_val holds inf"),
        ({"x_val": X, "y_val": changed(Y, 17, 3)}, "row 17 of y_val holds 3, but there are 3"),
    ],
)
def test_bad_arrays_are_refused_with_the_file_and_the_row(tmp_path, arrays, message):
    with pytest.raises(gf.GfjaxError, match=rf"set\.npz: .*{message}"):
        read(saved(tmp_path, **arrays))


def test_other_files_are_refused(tmp_path):
    whole = tmp_path.joinpath(saved(tmp_path)).read_bytes()
    contents = {
        "not a whole .npz": [whole[:-40], whole[:300] + b"!" + whole[301:], b"1,2,3\n", b""],
        "Git LFS pointer": [b"version https://example.org/spec/v1\noid sha256:00\n"],
    }
    for message, content in ((m, c) for m, each in contents.items() for c in each):
        (tmp_path / "set.npz").write_bytes(content)
        with pytest.raises(gf.GfjaxError, match=message):
            read(tmp_path / "set.npz")
    with zipfile.ZipFile(tmp_path / "set.npz", "w") as archive:
        archive.writestr("model/data.pkl", "")
    with pytest.raises(gf.GfjaxError, match="no array `x`"):
        read(tmp_path / "set.npz")


@pytest.mark.parametrize(
    ("y", "outputs", "dtype"),
    [(Y, 3, "int32"), (Y - 1.0, 1, "float32"), (X[:, 0], 4, "float32")],
)
def test_a_loss_of_ones_own_gets_an_output_for_each_class_or_target(tmp_path, y, outputs, dtype):
    facts = read(saved(tmp_path, y=y), "loss.py:loss").facts
    assert (facts["outputs"], facts["target_dtype"]) == (outputs, dtype)


@pytest.mark.parametrize(("value", "outputs"), [(255, None), (-1, None), (3, 3)])
def test_a_loss_of_ones_own_gets_no_stray_label(tmp_path, value, outputs):
    path = saved(tmp_path, y=changed(Y, 17, value))
    with pytest.raises(gf.GfjaxError, match=r"row 17 of y .*model\.outputs to 1"):
        read(path, "loss.py:loss", outputs)
    assert read(path, "loss.py:loss", 1).facts["outputs"] == 1


def test_integers_become_floats_unless_the_model_looks_them_up(tmp_path):
    def dtype(first, x=None):
        x = X[:, 0].astype(np.uint8) if x is None else x
        model = {"factory": lambda rngs: first(rngs=rngs)}
        config = {"task": "regress", "data": {"path": saved(tmp_path, x=x)}, "model": model}
        return load_config(config | {"arms": {"a": "fp32"}}).arrays.batch(0, 0, 2)["x"].dtype

    embedding = functools.partial(nnx.Embed, 256, 2)
    assert dtype(functools.partial(gf.nn.Linear, 4, 1)) == np.float32
    assert dtype(embedding) == np.int32
    with pytest.raises(gf.GfjaxError, match=r"row 17 of x .* no int32"):
        dtype(embedding, changed(Y, 17, 2**40))


def test_a_mode_that_only_an_inner_module_takes_is_warned_of(tmp_path):
    class Inner(nnx.Module):
        def __call__(self, x, train=False):
            return x

    model = {"factory": lambda rngs: nnx.Sequential(Inner(), head(3)(rngs))}
    config = {"task": "classify", "data": {"path": saved(tmp_path)}, "model": model}
    with pytest.warns(UserWarning, match=r"layers\.0 takes `train`"):
        load_config(config | {"arms": {"a": "fp32"}})


def bridged(module, *inputs):
    wrapper = functools.partial(nnx.bridge.ToNNX, module)
    return lambda rngs: wrapper(rngs).lazy_init(*inputs) if inputs else wrapper(rngs)


def test_a_linen_model_needs_only_the_bridge(tmp_path):
    factory = bridged(linen.Sequential([linen.Dense(3)]), X[:1, 0])
    config = {"data": {"path": saved(tmp_path, x=X[:, 0])}, "model": {"factory": factory}}
    with jax.numpy_rank_promotion("allow"):
        prepare(experiment := load_config(config | {"task": "classify", "arms": {"a": "gf16"}}))
    assert list(experiment.arms["a"].plan.layers) == ["layers_0"]


def head(size):
    return lambda rngs: nnx.Sequential(lambda x: x[:, 0], nnx.Linear(4, size, rngs=rngs))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"task": "clasify"}, "did you mean 'classify'"),
        ({"data": {}}, "needs data.path"),
        ({"data": {"x": X, "y": Y}}, "numpy.savez"),
        ({"model": {"context": 8}}, "model.context is for text"),
        ({"task": "language", "model": {"patch": 2}}, "model.patch is for arrays"),
        ({"model": {"patch": 3}}, "does not divide 4 × 4; set model.patch to one of 1, 2, 4"),
        ({"model": {"outputs": 2}}, "row 2 of y holds 2, but there are 2 classes"),
        ({"model": {"factory": head(2)}}, r"set\.npz: row 2 of y holds 2, but the model gives 2"),
        ({"model": {"factory": head(2)}, "task": "regress"}, r"targets' shape, \(2,\).*\(2, 2\)"),
        ({"model": {"factory": nnx.Sequential(abs)}}, "a function that builds"),
        ({"model": {"factory": lambda rngs: nnx.GRUCell(1, 1, rngs=rngs)}}, "missing a required"),
        ({"model": {"factory": lambda rngs: nnx.Linear(5, 3, rngs=rngs)}}, r"float32\[2, 4, 4\]"),
        ({"model": {"factory": bridged(linen.Dropout(0.0))}}, "takes `deterministic`"),
        ({"model": {"factory": lambda vocab: None}}, "may take shape, outputs and rngs"),
        ({"model": {"factory": "<factory __main__:gone>"}}, "gone was handed over from Python"),
        ({"task": lambda o, y: o * y[:, None].astype(o.dtype)}, "each label with every output"),
        ({"task": lambda o, y: o[:, 0], "model": {"factory": head(2)}}, "row 2 of y holds 2"),
        ({"model": {"factory": functools.partial(head(3), size=1)}}, "correct its arguments"),
        ({"task": lambda outputs, y: outputs.mean()}, "each example's loss"),
        ({"task": lambda outputs, y: outputs.mean(0)}, "each example's loss"),
        ({"task": lambda outputs, y: np.asarray(outputs)}, "Write it in jax.numpy"),
        (
            {
                "task": jax.jit(lambda o, y: jnp.abs(o - y[None].astype(o.dtype)).mean(1)),
                "model": {"outputs": 1},
            },
            r"to \[batch, batch\]",
        ),
    ],
)
def test_a_config_that_does_not_suit_its_arrays_is_refused(tmp_path, config, message):
    base = {"task": "classify", "data": {"path": saved(tmp_path)}, "arms": {"a": "fp32"}}
    with pytest.raises(gf.GfjaxError, match=message):
        prepare(load_config(base | config))


def test_images_with_their_channels_first_are_refused(tmp_path):
    data = {"path": saved(tmp_path, x=np.zeros((60, 3, 8, 8)))}
    with pytest.raises(gf.GfjaxError, match=r"x\.transpose\(0, 2, 3, 1\)"):
        load_config({"task": "classify", "data": data, "arms": {"a": "fp32"}})
