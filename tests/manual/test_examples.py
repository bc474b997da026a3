"""The manual's examples. Its Python runs, and its YAML and commands are read as a user's are."""

import csv
import json
import re
import shlex
import shutil
import struct
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import typer
from flax import linen

import gfjax as gf
from gfjax.cli import app
from tests.checkpoints import TEXT, write_checkpoint
from tests.support import ROOT, normal

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md")), *sorted(ROOT.glob("experiments/*/*.md"))]
GUIDES = [DOCS / f"{name}.md" for name in ("qat", "mixed-precision", "datapath")]
PYTORCH = DOCS / "pytorch.md"  # which tests/pytorch runs, on a real checkpoint
# The examples from these headings on compile large programs, so only `make slow` runs them.
SLOW_FROM = {"simulate": "## gf.nn", "pretrained": "## The loader", "search": "# Searching"}
TRACKING = "## Each row as it is logged"  # in results.md
COMMANDS = typer.main.get_command(app).commands
QUICK_COMMANDS = ("formats", "chips", "round", "vectors", "plan")


def blocks(page, language, start=None, stop=None):
    """Of the whole page, or from one heading up to another."""
    text = page.read_text("utf-8")
    text = text[text.index(start) if start else 0 : text.index(stop) if stop else None]
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.M)


def for_pages(pages):
    return pytest.mark.parametrize("page", pages, ids=[str(p.relative_to(ROOT)) for p in pages])


def pages_with(language):
    return [page for page in PAGES if blocks(page, language)]


def save_files(page):
    """Writes each YAML block that the page tells the reader to save."""
    pattern = r"Save\sthis\sas\s`(\S+)`.*?^```yaml\n(.*?)^```"
    for name, text in re.findall(pattern, page.read_text("utf-8"), re.DOTALL | re.M):
        Path(name).write_text(text, "utf-8")


def shell_lines(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True) for line in lines]


def gfjax_commands(page):
    return [words[words.index("gfjax") + 1 :] for words in shell_lines(page) if "gfjax" in words]


def run_command(name, *arguments):
    COMMANDS[name].invoke(COMMANDS[name].make_context(name, list(arguments)))


def run_python(page, names, start=None, stop=None):
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        for code in blocks(page, "python", start, stop):
            exec(code, names)
            # A comment that begins with a number is the value of its line.
            for line, value in re.findall(r"^(\S[^=\n]*\(.*)  # ([\d.]+)$", code, re.M):
                assert float(eval(line, names)) == float(value)
    return names


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("corpus.txt").write_text(TEXT)
    np.savez("digits.npz", x=normal(0, 40, 8, 8), y=np.arange(40) % 10)
    for name, header in (("diabetes", "age,sex,target"), ("houses", "rooms,area,price")):
        np.savetxt(f"{name}.csv", normal(0, 40, 3), delimiter=",", header=header, comments="")


def given():
    """What the pages other than the guides take the reader to have."""
    Path("policy.yaml").write_text("gf16")
    write_checkpoint(Path("HuggingFaceTB/SmolLM2-135M"), "llama")
    shutil.copytree(ROOT / "tests/promises/schema-1/run", "runs/quickstart")
    model = linen.Sequential([linen.Embed(9, 8), linen.Dense(8), linen.relu, linen.Dense(9)])
    tokens = jnp.arange(16).reshape(2, 8) % 9
    return {
        **{"gf": gf, "jax": jax, "jnp": jnp, "x": normal(0, 2, 4, 32), "w": normal(1, 32, 4)},
        **{"model": model, "params": model.init(jax.random.key(0), tokens), "tokens": tokens},
    }


_STOPS = SLOW_FROM | {"results": TRACKING}


@for_pages(
    [
        p
        for p in PAGES
        if p not in (*GUIDES, PYTORCH) and blocks(p, "python", stop=_STOPS.get(p.stem))
    ],
)
def test_the_python_runs(page):
    run_python(page, given(), stop=_STOPS.get(page.stem))


@pytest.mark.slow
@for_pages([DOCS / f"{name}.md" for name in SLOW_FROM])
def test_the_slow_python_runs(page):
    run_python(page, given())


def wandb_records(path):
    """The file is a LevelDB log, for which wandb has no reader in Python."""
    from wandb.proto.wandb_internal_pb2 import Record

    header = struct.Struct("<IHB")  # a checksum, a length and a kind; the file's own is as long
    data, start = path.read_bytes(), header.size
    assert len(data) < 2**15  # one block, so no record is split
    while start < len(data):
        _, length, _ = header.unpack_from(data, start)
        start += header.size + length
        yield Record.FromString(data[start - length : start])


def logged_to_wandb(folder):
    """By run, step and key, from the files that an offline run leaves for `wandb sync`."""
    found = {}
    for path in folder.glob("offline-run-*/*.wandb"):
        records = list(wandb_records(path))
        name = next(each.run.display_name for each in records if each.HasField("run"))
        for history in (each.history for each in records if each.HasField("history")):
            for item in history.item:
                key = item.key or ".".join(item.nested_key)
                if not key.startswith("_"):  # wandb's own
                    found[name, history.step.num, key] = json.loads(item.value_json)
    return found


def logged_to_mlflow(client, experiment):
    found = {}
    for run in client.search_runs([experiment]):
        assert run.info.status == "FINISHED"
        for key in run.data.metrics:
            for metric in client.get_metric_history(run.info.run_id, key):
                found[run.info.run_name, metric.step, key] = metric.value
    return found


def test_wandb_and_mlflow_store_every_figure_of_metrics_csv(tmp_path, monkeypatch):
    """Both libraries write to this test's folder. They probe no machine and report to no one."""
    offline = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_X_DISABLE_MACHINE_INFO": "true",
        "WANDB_X_DISABLE_META": "true",
        "WANDB_X_DISABLE_STATS": "true",
        "WANDB_CONSOLE": "off",
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    folders = ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR")
    for name, value in (offline | dict.fromkeys(folders, str(tmp_path))).items():
        monkeypatch.setenv(name, value)
    names = run_python(DOCS / "results.md", {"gf": gf}, start=TRACKING)
    names["wandb"].teardown()  # stops its writer, which completes the files

    rows = csv.DictReader(Path("runs/tiny/metrics.csv").read_text().splitlines())
    expected = {
        (f"{row['arm']}-seed{row['seed']}", int(row["step"]), key): float(row[key])
        for row in rows
        for key in ("train_loss", "val_loss", "lr")
        if row[key]
    }
    assert {"fp32-seed0", "gf16-seed0"} <= {run for run, _, _ in expected}
    assert logged_to_wandb(tmp_path / "wandb") == expected
    assert logged_to_mlflow(names["client"], names["experiment"]) == expected


def test_the_tour_prints_what_it_says_and_ends_in_a_table_with_intervals(capsys):
    """`make installs` runs it in Jupyter."""
    cells, names = json.loads((DOCS / "tour.ipynb").read_text("utf-8"))["cells"], {}
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        for cell in cells:
            if cell["cell_type"] == "code":
                code = "".join(cell["source"])
                exec(code, names)
                said = re.findall(r"  # ([\d.]+)$", code, re.M)
                assert capsys.readouterr().out.split() == said
    arms = names["table"].groupby("arm")[["accuracy", "low", "high"]].mean()
    assert arms.accuracy["fp32"] > 0.9 and arms.low["e2m1"] > 0
    assert arms.low["gf16"] < arms.high["gf16"] < arms.low["e2m1"]


@pytest.mark.slow
def test_the_qat_guide_recovers_over_half_of_ptqs_loss_and_learns_e2m5_and_better_scales(capsys):
    losses = run_python(DOCS / "qat.md", {})["losses"]
    assert 0 < losses["QAT"] - losses["float32"] < (losses["PTQ"] - losses["float32"]) / 2
    *_, widths, scales = capsys.readouterr().out.splitlines()
    by_amax, learned = map(float, re.findall(r"[\d.]+", scales))
    assert widths == "2 5" and learned < 0.8 * by_amax


def test_a_plan_prints_as_the_manual_shows(capsys):
    run_python(DOCS / "simulate.md", given(), start="## The plan", stop="## Weights and names")
    assert capsys.readouterr().out == blocks(DOCS / "simulate.md", "text")[0]


@pytest.mark.parametrize(
    ("scale", "same_gradients"), [(None, True), ("tensor", True), ("channel", False)]
)
def test_gradients_differ_from_fake_quantization_as_the_qat_guide_says(scale, same_gradients):
    fp8 = gf.Quantizer("e4m3", scale=scale)

    def simulated(x, w):
        return gf.matmul(x, w, gf.Precision(weights=fp8, activations=fp8))

    def fake(x, w):
        return gf.quantize(x, fp8, axis=-1) @ gf.quantize(w, fp8, axis=0)

    def result_and_gradients(function):
        result, backward = jax.vjp(function, normal(0, 8, 8), normal(1, 8, 8))
        return result, *backward(normal(2, 8, 8))

    ours, theirs = (jax.jit(result_and_gradients, static_argnums=0)(f) for f in (simulated, fake))
    agree = [np.allclose(a, b, rtol=0, atol=1e-5) for a, b in zip(ours, theirs, strict=True)]
    assert agree == [True, same_gradients, same_gradients]


def test_the_mixed_precision_loop_learns_with_its_weights_in_bf16():
    names = run_python(DOCS / "mixed-precision.md", {})
    assert names["loss"] < 1e-3
    kernel = names["params"]["dense"]["kernel"]
    np.testing.assert_array_equal(gf.quantize(kernel, "bf16"), kernel)


def test_the_datapath_guide_prints_the_tables_that_it_shows(capsys):
    run_python(DOCS / "datapath.md", {})
    sweep, _, prices = blocks(DOCS / "datapath.md", "text")
    assert capsys.readouterr().out == sweep + prices


@for_pages(pages_with("yaml"))
def test_the_yaml_loads(page):
    for text in blocks(page, "yaml"):
        Path("example.yaml").write_text(text, "utf-8")
        if re.search("^arms:", text, re.M):
            run_command("plan", "example.yaml")
        else:
            with warnings.catch_warnings(action="ignore"):
                assert gf.Policy.load("example.yaml").rules


@pytest.mark.parametrize("name", ["ptq", "mixed-precision", "policies"])
def test_the_policies_in_tables_load(name):
    cells = re.findall(r"\| `([{\[].*[}\]])` \|$", (DOCS / f"{name}.md").read_text("utf-8"), re.M)
    assert len(cells) >= 2
    for cell in cells:
        Path("example.yaml").write_text(cell, "utf-8")
        assert gf.Policy.load("example.yaml").rules


@for_pages(pages_with("sh"))
def test_the_commands_are_understood_and_the_quick_ones_run(page):
    save_files(DOCS / "configs.md")
    save_files(page)
    Path("runs/mine-search").mkdir(parents=True)
    Path("runs/mine-search/policy.yaml").write_text("gf16")
    targets = re.search(r"\.PHONY: (.*)", (ROOT / "Makefile").read_text())[1].split()
    for words in shell_lines(page):
        if words[:1] == ["make"]:
            assert words[1] in targets
        if "-m" in words:
            assert (ROOT / words[words.index("-m") + 1].replace(".", "/") / "__main__.py").exists()
    for name, *arguments in gfjax_commands(page):
        options = COMMANDS[name].make_context(name, list(arguments)).params
        if name in QUICK_COMMANDS:
            run_command(name, *arguments)
        elif name == "run":
            run_command("plan", options["config"], *(options["overrides"] or ()))
        elif name == "eval":
            files = (p.rpartition("=")[2] for p in options["policies"] if p.endswith(".yaml"))
            assert all(Path(file).exists() for file in files)


def test_the_slurm_lines_ask_for_gpus_and_use_only_variables_that_slurm_sets():
    scripts = [text for text in blocks(DOCS / "devices.md", "sh") if re.search("srun|SBATCH", text)]
    assert len(scripts) == 2 and all(re.search("--gpus|--gres=gpu", text) for text in scripts)
    assert set(re.findall(r"\$(\w+)", "".join(scripts))) == {"SLURM_ARRAY_TASK_ID"}


@pytest.mark.exhaustive
@for_pages([*GUIDES, *(DOCS / f"{name}.md" for name in ("ptq", "formats", "configs"))])
def test_a_guides_commands_run_from_top_to_bottom(page, capsys):
    """With a few steps, and a tiny checkpoint in place of the download."""
    save_files(page)
    for policy in Path().glob("*.yaml"):  # a packed weight's blocks must divide its 16 inputs
        policy.write_text(policy.read_text("utf-8").replace("block: 64", "block: 8"), "utf-8")
    write_checkpoint(Path("EleutherAI/pythia-70m"), "gpt_neox", max_position_embeddings=256)
    Path("book.txt").write_text(TEXT)
    Path("other.txt").write_text(" ".join(f"w{i**3 % 31}" for i in range(300)))
    commands = gfjax_commands(page)
    assert commands
    for name, *arguments in commands:
        if name in ("run", "search") and arguments[0].endswith(".yaml"):
            arguments += ["train.steps=8", "train.warmup=1", "data.eval_tokens=256"]
        try:
            run_command(name, *arguments, "--json")
        except typer.Exit as stop:
            assert stop.exit_code == 0
        assert json.loads(capsys.readouterr().out)["schema"] == 1
