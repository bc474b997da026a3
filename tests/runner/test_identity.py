"""A run is what its id says: changed code is trained again, and unchanged code is not."""

import importlib
import json
import os
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors import numpy as safetensors

import gfjax as gf
from gfjax.runner.model.experiment import load_config
from gfjax.runner.store.corrections import corrections_by_arm
from gfjax.runner.store.runs import schedule_of
from tests.checkpoints import write_checkpoint
from tests.support import FIXED_TEXT, ROOT, compilations, steps_taken

FILES = {
    "nets.py": """
import functools
import jax, jax.numpy as jnp, numpy as np
from flax import nnx
from blocks import GAIN, squash
from parts.scales import SPREAD, scaled

class Net(nnx.Module):
    def __init__(self, vocab, rngs, table=None, power=1):
        from lazy import SHIFT
        start = SPREAD * jax.random.normal(rngs.params(), (vocab, vocab))
        self.table = nnx.Param(start + (float(np.load(table)) if table else 0))
        self.nothing = nnx.Param(jnp.zeros((0, 3)))
        self.seen = nnx.BatchStat(jnp.zeros(()))
        self.shift, self.power, self.deterministic = SHIFT, power, False

    def __call__(self, tokens):
        from lazier import BIAS
        self.seen[...] += 0.25
        x = jax.nn.one_hot(tokens, len(self.table[...])) @ self.table[...]
        x = jax.checkpoint(jax.jit(squash))(GAIN * scaled(x) + self.shift) ** self.power
        return x * (1.5 if self.deterministic else 1.0) + BIAS * (len(tokens) // 3)

    def eval(self):
        self.deterministic = True

make = functools.partial(Net, power=3)
""",
    "blocks.py": """
import jax, jax.numpy as jnp
GAIN = 1.0

@jax.custom_vjp
def squash(x):
    return jnp.tanh(x)

squash.defvjp(lambda x: (jnp.sin(x), None), lambda _, g: (0.5 * g,))
""",
    "parts/scales.py": """
import functools
SPREAD, scaled = 0.1, functools.partial(lambda a, x: a * x, 2)
""",
    "lazy.py": "SHIFT = 0.1",
    "lazier.py": "BIAS = 0.1",
}


def write_project(folder):
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    np.save(folder / "table.npy", 0.0)
    return folder


def config_of(folder):
    model = {"factory": f"{folder}/nets.py:make", "options": {"table": f"{folder}/table.npy"}}
    return {
        "data": {"path": FIXED_TEXT, "eval_tokens": 16},
        "model": model | {"context": 4},
        "train": {"steps": 4, "batch": 4, "lr": 0.1, "telemetry_every": 0, "checkpoint_every": 2},
        "seeds": 1,
        "arms": {"a": "fp32"},
    }


def edit(path, old, new):
    """It keeps the file's time, as an edit within a second of the last one does."""
    before = path.stat()
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def identity(folder):
    return load_config(config_of(folder)).architecture(8).identity(4)


def run(folder, *overrides):
    return gf.runner.run(config_of(folder), folder / "out", overrides=overrides)["arms"]["a"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    return write_project(tmp_path / "project")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return identity(write_project(tmp_path_factory.mktemp("original")))


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(("blocks.py", "1.0", "2.0"), id="an imported constant"),
        pytest.param(("lazy.py", "0.1", "0.2"), id="an import in the factory"),
        pytest.param(("lazier.py", "0.1", "0.2"), id="one in the forward pass, for large batches"),
        pytest.param(("parts/scales.py", "0.1", "0.2"), id="a package that sets initial weights"),
        pytest.param(("parts/scales.py", "x, 2", "x, 3"), id="a partial"),
        pytest.param(("blocks.py", "0.5", "0.7"), id="a custom gradient"),
        pytest.param(("blocks.py", "tanh", "sinh"), id="the function that has it"),
        pytest.param(("nets.py", "1.5", "1.7"), id="evaluation mode"),
        pytest.param(("nets.py", "0.25", "0.75"), id="a running statistic"),
    ],
)
def test_a_change_to_what_is_trained_changes_the_id(project, change):
    before = identity(project)
    edit(project / change[0], *change[1:])
    assert identity(project) != before


def test_a_factory_that_rounds_by_itself_gets_a_new_id_for_another_chip(project):
    (project / "nets.py").write_text(
        "import gfjax as gf\n"
        "class make(gf.nn.Embed):\n"
        "    def __init__(self, vocab, rngs, table): super().__init__(vocab, vocab, rngs=rngs)\n"
        "    def __call__(self, tokens):\n"
        "        precision = gf.Precision(matmul='bf16', accumulator='h100')\n"
        "        return gf.matmul(super().__call__(tokens), self.embedding[...], precision)"
    )
    before = identity(project)
    assert identity(project) == before
    edit(project / "nets.py", "h100", "a100")
    assert identity(project) != before


def test_a_sum_that_a_layer_now_rounds_changes_the_id(project):
    (project / "nets.py").write_text(
        "import gfjax as gf\n"
        "class make(gf.nn.Embed):\n"
        "    def __init__(self, vocab, rngs, table): super().__init__(vocab, vocab, rngs=rngs)\n"
        "    def __call__(self, tokens): return (lambda x, y: x + y)(super().__call__(tokens), 1.)"
    )
    before = identity(project)
    edit(project / "nets.py", "(lambda x, y: x + y)", "self.add_residual")
    assert identity(project) != before


@pytest.mark.slow
def test_comments_names_and_the_process_do_not_change_the_id(project, original):
    edit(project / "nets.py", "Net", "Renamed")
    edit(project / "blocks.py", "GAIN =", "# a comment\nGAIN =")
    for name in ("nets.py", "blocks.py"):
        edit(project / name, "squash", "flatten")
    program = "import sys, json; from gfjax.runner.model.experiment import load_config as load; "
    program += "print(load(json.loads(sys.argv[1])).architecture(8).identity(4))"
    settings = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": str(ROOT)}
    settings |= {"JAX_NUMPY_DTYPE_PROMOTION": "standard", "JAX_NUM_CPU_DEVICES": "1"}
    command = [sys.executable, "-c", program, json.dumps(config_of(project))]
    assert subprocess.check_output(command, text=True, env=settings).strip() == original


def test_code_behind_a_callback_counts_by_its_source(project):
    call = "jax.pure_callback(lambda x: np.tanh(x), x, x)"
    edit(project / "blocks.py", "return jnp.tanh(x)", f"import numpy as np; return {call}")
    before = identity(project)
    edit(project / "blocks.py", "np.tanh", "np.sinh")
    assert identity(project) != before


def test_a_module_that_the_caller_imported_serves_until_it_is_edited(
    project, original, monkeypatch
):
    nothing = project / "nothing.py"
    nothing.write_text("from flax import nnx\nmake = lambda: nnx.identity")
    with pytest.raises(gf.GfjaxError, match="NNX module"):  # by which earlier modules are forgotten
        load_config({"model": {"factory": f"{nothing}:make"}, "arms": {"a": "fp32"}})
    monkeypatch.syspath_prepend(project)
    importlib.import_module("blocks").GAIN = 2.0
    assert identity(project) != original
    edit(project / "blocks.py", "GAIN = 1.0", "GAIN = 1.  ")
    assert identity(project) == original


def test_random_values_that_no_seed_decides_are_warned_of(project):
    edit(project / "nets.py", "start = SPREAD", "start = np.random.rand()")
    with pytest.warns(UserWarning, match="differs each time it is built"):
        identity(project)


def test_edited_code_is_trained_again_and_each_project_trains_its_own(project, tmp_path, capsys):
    first = run(project)
    edit(project / "blocks.py", "GAIN = 1.0", "GAIN = 9.0")
    with pytest.raises(gf.GfjaxError, match="has changed since"):
        gf.runner.report(project / "out")
    edited = run(project)
    assert edited["runs"] != first["runs"] and edited["val_loss"] != first["val_loss"]
    assert "again: the computation of the factory's model changed" in capsys.readouterr().err
    with compilations() as compiled:
        assert run(write_project(tmp_path / "other")) == first
    assert not [name for name in compiled if "train_step" in name]


def test_a_file_that_the_options_name_is_trained_as_it_was_hashed(project, capsys):
    first = run(project, "seeds=2")
    shutil.rmtree(project / "out")
    with steps_taken(lambda *_: np.save(project / "table.npy", 1.0)):
        assert run(project, "seeds=2") == first
    assert run(project, "seeds=2")["val_loss"] != first["val_loss"]
    assert "again: the initial weights of the factory's" in capsys.readouterr().err


def test_after_an_upgrade_a_folder_opens_unless_its_source_has_changed(project):
    run(project)
    edit(project / "lazy.py", "SHIFT", "# a comment\nSHIFT")
    assert gf.runner.load_model(project / "out").nothing.shape == (0, 3)
    edit(project / "lazy.py", "# a comment\n", "")
    path = project / "out/experiment.json"
    manifest = json.loads(path.read_text())
    manifest["traced"] |= dict.fromkeys(("model", "computation", "tracer"), "another JAX's")
    path.write_text(json.dumps(manifest))
    assert gf.runner.load_model(project / "out").shift == 0.1
    edit(project / "lazy.py", "0.1", "0.2")
    with pytest.raises(gf.GfjaxError, match="has changed since"):
        gf.runner.load_model(project / "out")


@pytest.mark.parametrize(
    ("product", "correction"),
    [
        (lambda x, w: x @ w[0], None),
        (lambda x, w: jax.lax.ragged_dot(x, w, jnp.array([1, len(x) - 1])), "ragged dot"),
        (lambda x, w: (jax.lax.complex(x, x) @ jax.lax.complex(*w)).real, "complex matmul"),
    ],
)
def test_a_product_that_now_runs_otherwise_is_a_correction_of_every_arm(product, correction):
    class Net(nnx.Module):
        def __init__(self, vocab):
            self.w = nnx.Param(jnp.ones((2, vocab, vocab)))

        def __call__(self, tokens):
            x = jax.nn.one_hot(tokens.ravel(), self.w.shape[1])
            return jax.jit(product)(x, self.w[...]).reshape(*tokens.shape, -1)

    experiment = load_config({"model": {"factory": Net}, "arms": {"a": "fp32", "b": "mxfp8"}})
    for names in corrections_by_arm(experiment).values():
        assert [correction in name for name in names] == ([True] if correction else [])


def test_ids_know_attention_under_simulate_by_its_numbers():
    def factory(vocab, rngs):
        embed = nnx.Embed(vocab, vocab, rngs=rngs)
        return nnx.Sequential(embed, gf.nn.Attention(vocab, 2, rngs=rngs))

    arm = load_config({"model": {"factory": factory}, "arms": {"a": "gf16"}}).arms["a"]
    assert {"layers.1.scores", "layers.1.mix"} < arm.plan.layers.keys()
    hashed = {name.removeprefix("layers.1.") for name in schedule_of(arm)["compute"]["layers"]}
    assert hashed == {"qkv", "matmul1", "matmul2", "out"}


def test_a_copy_of_a_checkpoint_keeps_its_weights_when_the_first_is_overwritten(tmp_path):
    def architecture(name):
        model = {"pretrained": str(tmp_path / name), "context": 8}
        return load_config({"model": model, "arms": {"a": "fp32"}}).architecture(40)

    def head(architecture):
        return architecture.initial_weights(0).params["embed.embedding"]

    first = architecture(write_checkpoint(tmp_path / "a", "llama").name)
    expected = head(first)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    for path in (tmp_path / "a").glob("*.safetensors"):
        safetensors.save_file({k: 2 * x for k, x in safetensors.load_file(path).items()}, path)
    np.testing.assert_array_equal(head(architecture("b")), expected)
    with pytest.raises(gf.GfjaxError, match="changed while the command ran"):
        head(first)
