"""What the studies share: their text, their models, and how they train and store results."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gfjax as gf
from gfjax.compiler import keep_compiled_code
from gfjax.data.download import fetch
from gfjax.files import bundled, to_json, write_file
from gfjax.policy.yaml import read_yaml
from gfjax.reports.html.page import Drawing
from gfjax.results.runs import RunResults, TrainedArm, environment
from gfjax.results.scores import EvalResults, ScoredArm

MODELS = {
    "pythia-70m": "EleutherAI/pythia-70m",
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M",
    "distilgpt2": "distilbert/distilgpt2",
}
_KEPT = {
    "status",
    "bits",
    "val_loss",
    "delta",
    "verdict",
    "open",
    "tuned",
    "tuned_at_edge",
    "kl",
    "gradient_sqnr_db",
    "accuracy",
    "accuracy_delta",
}
Arms = dict[str, TrainedArm]
Scored = dict[str, dict[str, ScoredArm]]  # by model and policy


def shakespeare() -> Path:
    data = read_yaml(bundled()["shakespeare"])["data"]
    return fetch(data["url"], data["sha256"])


def halves_of_shakespeare(folder: Path) -> tuple[Path, Path]:
    """One to score, and one to calibrate on."""
    text, paths = shakespeare().read_text("utf-8"), (folder / "first.txt", folder / "second.txt")
    write_file(paths[0], text[: len(text) // 2])
    write_file(paths[1], text[len(text) // 2 :])
    return paths


def in_blocks(weights: gf.Quantizer) -> gf.Policy:
    """It leaves the embedding and the head alone."""
    return gf.Policy(gf.Rule("blocks", gf.Precision(weights=weights)))


def _brief(data: Any) -> Any:
    """With only those figures of each arm that a study keeps."""
    if isinstance(data, TrainedArm):
        return data.model_dump(include=_KEPT)
    if isinstance(data, ScoredArm):
        kept = data.model_dump(include={"status", "loss", "kl", "first_nonfinite"})
        return kept | {"kl_interval": data.intervals["kl"].model_dump()}
    return {k: _brief(v) for k, v in data.items()} if isinstance(data, dict) else data


class Study:
    """Its runs go to runs/NAME, and so resume. Only small results go beside its script."""

    def __init__(self, script: str) -> None:
        keep_compiled_code()
        self.folder = Path(script).parent
        self.runs = Path("runs", self.folder.name)

    def train(self, config: str = "config", *overrides: str, out: str = "") -> Arms:
        path = self.folder / f"{config}.yaml"
        results = gf.runner.run(path, self.runs / (out or config), overrides=overrides)
        return RunResults.model_validate(results).arms

    def evaluate(self, policies: Mapping[str, Any]) -> Scored:
        """Each pretrained model on the first 2048 tokens."""
        found = {}
        for name, model in MODELS.items():
            results = gf.runner.evaluate(model, shakespeare(), policies, tokens=2048)
            found[name] = EvalResults.model_validate(results).arms
        return found

    def save(self, results: dict[str, Any], *drawings: Drawing) -> None:
        write_file(self.folder / "results.json", to_json(_brief(results) | environment()) + "\n")
        for drawing in drawings:
            write_file(self.folder / f"{drawing.name}.svg", drawing.file("svg"))
        print(f"Wrote results.json and the figures in {self.folder}")
