"""Each kind of package, installed alone in an empty environment, away from the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.hardware.tools import assert_passes
from tests.support import ROOT

pytestmark = pytest.mark.installs


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
    return folder


def installed(folder, *packages):
    """A function that runs a command in that folder, beside a new environment."""
    settings = {key: value for key, value in os.environ.items() if not key.startswith("PYTHON")}

    def call(*command):
        return subprocess.check_output(command, cwd=folder, env=settings)

    call(sys.executable, "-m", "venv", "venv")
    call("venv/bin/python", "-m", "pip", "install", "--quiet", *packages)
    return call


@pytest.mark.parametrize("kind", ["whl", "tar.gz", "git"])
def test_it_installs_runs_the_quick_start_and_writes_a_unit_that_passes(kind, built, tmp_path):
    source = f"git+{ROOT.as_uri()}" if kind == "git" else next(built.glob(f"*.{kind}"))
    call = installed(tmp_path, source)
    assert len(list(tmp_path.glob("venv/lib/*/site-packages/gfjax/py.typed"))) == 1
    results = json.loads(call("venv/bin/gfjax", "run", "quickstart", "--json"))
    verdicts = {name: arm["verdict"] for name, arm in results["arms"].items()}
    assert verdicts.pop("golden") in ("worse", "diverged")  # as the README says
    expected = {"gf16": "equivalent", "bf16": "worse", "fp16": "diverged", "e5m2": "worse"}
    assert {name: verdicts[name] for name in expected} == expected
    assert b"<svg" in (tmp_path / "runs/quickstart/report.html").read_bytes()
    call("venv/bin/gfjax", "rtl", "--format", "gf16", "--out", "unit")
    assert_passes(tmp_path / "unit")


def test_the_notebook_runs_in_jupyter_from_the_wheel(built, tmp_path):
    call = installed(
        tmp_path, next(built.glob("*.whl")), "nbconvert", "ipykernel", "pandas", "scikit-learn"
    )
    shutil.copy(ROOT / "docs/tour.ipynb", tmp_path)
    call("venv/bin/jupyter", "nbconvert", "--execute", "--to", "html", "tour.ipynb")
    page = (tmp_path / "tour.html").read_text("utf-8")
    assert re.search("<td[^>]*>worse</td>", page)
