"""`evaluate`: a pretrained model's loss under each policy, and where the damage comes from."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from gfjax.analysis.statistics import MARGIN
from gfjax.data.corpus import TextOptions
from gfjax.errors import GfjaxError, located
from gfjax.evaluation.policies import read_policies
from gfjax.evaluation.scoring import Evaluation, Ranges
from gfjax.files import PathLike
from gfjax.models.other_families import open_checkpoint
from gfjax.progress import Progress
from gfjax.reports.display import shown
from gfjax.reports.evaluation import eval_finding
from gfjax.results.costs import MemoryLike, read_memory
from gfjax.results.scores import MAX_AUTO_TOKENS
from gfjax.runner.config.schema import export_kinds, positive
from gfjax.runner.store.evaluations import StoredMeasurements
from gfjax.runner.store.folder import Folder


def evaluate(
    model: PathLike,
    text: PathLike,
    policies: Sequence[str] | Mapping[str, object],
    out: PathLike | None = None,
    *,
    tokens: int | Literal["auto"] = 4096,
    context: int | None = None,
    export: Sequence[str] = (),
    progress: bool = True,
    margin: float = MARGIN,
    bos: bool | None = None,
    revision: str | None = None,
    sample: str | None = None,
    calibration: PathLike | None = None,
    calibration_tokens: int | None = None,
    field: str | None = None,
    calibration_field: str | None = None,
    dtype: str | None = None,
    calibration_dtype: str | None = None,
    calibration_rule: str | float | None = None,
    memory: MemoryLike = None,
    ranges: bool = False,
) -> dict[str, Any]:
    """Scores a pretrained model under each policy, against float32.

    Args:
        model: A Hugging Face name or a local folder, of a causal language model. A family that
            `gf.models.load_pretrained` lacks goes through transformers, with the `torch` extra.
        text: A text file, or another corpus. Of conversations, the assistant's tokens are scored.
        policies: Each as it is typed on the command line, where `NAME=POLICY` gives it a
            name, or a mapping from names to policies.
        out: A folder for results.json and report.html. With one, a repeated call resumes.
        tokens: At most so many, from the start, are cut into windows. A short last one is left out.
            `auto` takes the windows of the first 131,072 in a random order, and scores a policy
            until its interval lies wholly inside or wholly outside ±margin.
        context: The tokens in a window, of which all but the first are scored. By default 256.
            A conversation is one window, cut short after so many: by default 2048.
        export: As for `run`.
        progress: Whether to show progress on standard error.
        margin: The largest difference in the loss that does not matter, in nats.
        bos: Whether each window, and the prompt, starts with the model's BOS token. By default
            they do if the tokenizer adds one.
        revision: The branch, tag or commit of a model on the Hugging Face hub.
        sample: A prompt, which each arm continues greedily for 32 tokens.
        calibration: Another text, from which `scale: calibrated`, `smooth` and `rounding: gptq`
            take their statistics. It may repeat no passage of what is scored.
        calibration_tokens: How many of its tokens, from its start. By default 4096, or all of a
            shorter text.
        field, calibration_field: Where those two are JSON Lines or Parquet, the column that holds
            the text. By default `text`, or else `messages`.
        dtype, calibration_dtype: Where they are `.bin` files, their tokens' type, as `data.dtype`.
        calibration_rule: For `scale: calibrated`, as `rule` is for `gf.calibrate`.
        memory: The constants behind `energy`: a `gf.hardware.Memory`, or a mapping of some of them.
        ranges: Whether the report plots every policy's values against its formats' ranges. By
            default it does so for the one with the largest KL, and for any that gives Inf or NaN.

    Returns:
        What results.json holds.

    >>> gf.runner.evaluate(folder, "corpus.txt", ["gf16"])
    Traceback (most recent call last):
    gfjax.errors.GfjaxError: ...: config.json is missing; copy or download the whole checkpoint
    """
    named = read_policies(policies)
    kinds, margin = export_kinds(export), positive("`margin=`", margin)
    if ranges and out is None:
        raise GfjaxError("`ranges=` is about the report; add `out=`")
    if kinds and out is None:
        raise GfjaxError("an export needs a folder to go to; add `out=`")
    folder = None if out is None else Folder(out, "eval", ("results.json", "report.html"))
    is_auto = tokens == "auto"
    if isinstance(tokens, str) and not is_auto:
        raise GfjaxError(f"`tokens=` is a whole number, or auto; got {tokens!r}")
    count = MAX_AUTO_TOKENS if isinstance(tokens, str) else tokens
    scored = TextOptions(text, count, field, dtype, context, bos)
    other = TextOptions(calibration, calibration_tokens, calibration_field, calibration_dtype)
    with located("`memory=`"):
        memory = read_memory(memory)
    display = Progress(progress)
    with display.bar("reading the model and the text"):
        evaluation = Evaluation(
            open_checkpoint(model, revision),
            named,
            scored,
            other,
            sample,
            display,
            memory=memory,
            is_auto=is_auto,
            rule=calibration_rule,
            stored=StoredMeasurements(folder.path) if folder else None,
        )
    if folder:
        with folder.held(display.say):
            folder.record({})

    drawn: Ranges = "all" if ranges else "worst"
    results, samples = evaluation.run(margin, ranges=drawn if folder else "none")
    results.revision, results.finding = revision, eval_finding(results)
    if folder:
        from gfjax.reports.html.eval_page import eval_page

        with folder.held(display.say), display.bar("writing the report"):
            folder.publish(eval_page(results, evaluation.plans, samples), kinds, display.say)
    return shown(results, 'repeat the call with tokens="auto"')
