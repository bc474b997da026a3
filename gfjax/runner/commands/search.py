"""`search` and `sensitivity`: from what was asked to the files in a folder."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from gfjax.data.corpus import TextOptions
from gfjax.errors import GfjaxError, located
from gfjax.evaluation.calibrated_search import OnTextWithPasses
from gfjax.files import PathLike
from gfjax.policy.export import policy_file
from gfjax.progress import Progress
from gfjax.reports.display import shown
from gfjax.reports.searches import search_finding, sensitivity_finding
from gfjax.results.costs import MemoryLike, read_memory
from gfjax.runner.commands.run import run
from gfjax.runner.config.schema import export_kinds, positive
from gfjax.runner.model.experiment import load_config
from gfjax.runner.store.folder import Folder
from gfjax.runner.store.journal import StoredEntries
from gfjax.runner.training.search_target import Trained
from gfjax.search.function import Arguments, Function
from gfjax.search.measures import Damage
from gfjax.search.scanner import Limit, Scanner
from gfjax.search.spaces import space_to_search, spaces_to_scan
from gfjax.search.target import SearchTarget
from gfjax.search.text import OnText

_OUTPUTS = ("results.json", "report.html")
_READING, _WRITING = "reading the model and the data", "writing the report"
SubjectLike = PathLike | Mapping[str, object] | Callable[..., object]


class _FunctionOptions(NamedTuple):
    args: Any
    held_out: Sequence[Arguments] | None
    damage: Damage | None
    is_searched: bool


class _Passes(NamedTuple):
    calibration: TextOptions
    rule: str | float | None
    display: Progress


def search(
    subject: SubjectLike,
    out: PathLike | None = None,
    *,
    max_kl: float | None = None,
    max_loss: float | None = None,
    formats: Sequence[object] | None = None,
    role: str | None = None,
    text: PathLike | None = None,
    tokens: int | None = None,
    context: int | None = None,
    args: Arguments | None = None,
    held_out: Sequence[Arguments] = (),
    overrides: Sequence[str] = (),
    scan: str = "auto",
    export: Sequence[str] = (),
    progress: bool = True,
    cost: str | None = None,
    field: str | None = None,
    bos: bool | None = None,
    dtype: str | None = None,
    damage: Damage | None = None,
    max_damage: float | None = None,
    max_mb: float | None = None,
    memory: MemoryLike = None,
    calibration: PathLike | None = None,
    calibration_tokens: int | None = None,
    calibration_field: str | None = None,
    calibration_dtype: str | None = None,
    calibration_rule: str | float | None = None,
) -> dict[str, Any]:
    """Finds the cheapest per-layer schedule within a budget, and verifies it.

    It writes policy.yaml, results.json and report.html. Where nothing meets the budget, `met` is
    false and closest.yaml takes the place of policy.yaml. A repeated search resumes.

    Args:
        subject: A config, with `max_loss`; a pretrained model, with `text` and `max_kl`; or
            anything that `gf.simulate` accepts, with `args` and any budget.
        out: The folder to write to. By default `runs/NAME-search`.
        max_kl: The KL from float32 that is allowed, in nats. A function must return logits,
            alone or under that name.
        max_loss: For a config, by how much the loss after training may exceed the first arm's.
            For a function that returns one number, or names one `loss`, by how much it may change.
        formats: The candidates. By default a ladder from 4 to 32 bits. For the role
            `accumulator` they may be adders, and a chip comes with its operands, as in
            `{matmul: e4m3, accumulator: h100}`.
        role: The role or shorthand to set. All else is float32. By default `matmul`, or for the
            cost `weight-bytes`, both `weights` and `embeddings`.
        text: As for `evaluate`. Of its windows, the search sees one in four and the rest verify.
        tokens: How many of its tokens to use, at most. By default 6144.
        context: The tokens in a window. By default 256.
        args: The function's arguments, as a tuple.
        held_out: Further tuples of arguments, to verify on.
        overrides: Changes to a config, as for `run`.
        scan: How to find each layer's damage in each format. `direct` measures it. `gradient`
            estimates a KL from one backward pass, and `estimate` any damage from the formats'
            noise. `auto` is `direct` where that is quick, and else the first of those that applies.
        export: As for `run`.
        progress: As for `run`.
        cost: What to minimise. By default `bits`, the operands' mean width over the multiply-adds.
            `area` is their mean number of transistors, and `energy` that of the forward pass.
            `weight-bytes` is the model's size, and `bits` is then the mean over its parameters.
        field, bos, dtype: As for `evaluate`.
        damage: For a function with any result, your own measure. `damage(reference, result)` gets
            float32's result and another, and returns a number that is 0 if they are equal.
        max_damage: How much of it is allowed. With no `damage`, it limits the outputs' squared
            relative error.
        max_mb: A size, in millions of bytes, in place of a budget for the damage. The search then
            looks for the least damage within it.
        memory: As for `evaluate`. By default a config's own.
        calibration: For a pretrained model, another text. Candidates for the weights that have
            8 bits or fewer then use GPTQ, unless one asks for GPTQ or a calibrated scale itself.
        calibration_tokens, calibration_field, calibration_dtype, calibration_rule: As for
            `evaluate`.

    Returns:
        What results.json holds.

    >>> def model(params, x):
    ...     return jnp.tanh(x @ params["a"]["kernel"]) @ params["b"]["kernel"]
    >>> a, b, x, y = jax.random.normal(jax.random.key(0), (4, 32, 32))
    >>> params = {"a": {"kernel": a}, "b": {"kernel": b / 100}}
    >>> found = gf.runner.search(model, folder, args=(params, x), held_out=[(params, y)],
    ...                          max_kl=1e-2, formats=["e4m3", "gf16"], progress=False)
    >>> found["met"], found["schedule"]
    (True, {'a': 'e4m3', 'b': 'e4m3'})
    >>> low = gf.simulate(model, gf.Policy.load(folder / "policy.yaml"))
    """
    limit = _limit(subject, kl=max_kl, loss=max_loss, damage=max_damage, mb=max_mb)
    kinds, cost, display = export_kinds(export), _cost_under(limit, cost), Progress(progress)
    with located("`memory=`"):
        constants = read_memory(memory)
    out = _default_folder(subject, "search") if out is None else out
    folder = Folder(out, "search", _OUTPUTS, either=("policy.yaml", "closest.yaml"))
    on_text = TextOptions(text, tokens, field, dtype, context, bos)
    on_function = _FunctionOptions(args, held_out or None, damage, is_searched=True)
    other = TextOptions(calibration, calibration_tokens, calibration_field, calibration_dtype)
    is_calibrated = any(option is not None for option in (*other, calibration_rule))
    passes = _Passes(other, calibration_rule, display) if is_calibrated else None
    if passes and calibration is None:
        raise GfjaxError("the options of a calibration are about `calibration=`; give that too")
    measure = None if limit.of == "mb" else limit.of
    with display.bar(_READING):
        target = _target(subject, measure, folder.path, on_text, overrides, on_function, passes)
        if memory is not None:
            target.memory = constants
        space = space_to_search(target, role, formats, cost, scan)
    with _scanner(target, scan, folder, display) as scanner:
        results, plan = scanner.search(space, limit)
        results.finding = search_finding(results)

        from gfjax.reports.html.search_page import search_page

        name = "policy.yaml" if results.met else "closest.yaml"
        policy = policy_file(results.policy, f"{target.name}: {results.finding}")
        with display.bar(_WRITING):
            folder.publish(search_page(results, plan), kinds, display.say, **{name: policy})
    return shown(results)


def sensitivity(
    subject: SubjectLike,
    out: PathLike | None = None,
    *,
    formats: Sequence[object] | None = None,
    roles: Sequence[str] = ("weights", "activations"),
    text: PathLike | None = None,
    tokens: int | None = None,
    context: int | None = None,
    args: Arguments | None = None,
    overrides: Sequence[str] = (),
    scan: str = "auto",
    export: Sequence[str] = (),
    progress: bool = True,
    field: str | None = None,
    bos: bool | None = None,
    dtype: str | None = None,
    damage: Damage | None = None,
) -> dict[str, Any]:
    """The damage that each layer alone does, in each role and format, while all else is float32.

    It writes results.json and report.html, which has a heat map for each role. The arguments
    are those of `search`, with no budget.

    >>> loss = lambda params, x: (x @ params["layer"]["kernel"]).sum()
    >>> args = {"layer": {"kernel": jnp.array([1.25])}}, jnp.array([2.0])
    >>> found = gf.runner.sensitivity(loss, folder, args=args, formats=["e2m1"], progress=False)
    >>> {role: table["damage"] for role, table in found["sensitivity"]["roles"].items()}
    {'weights': {'layer': [0.5]}, 'activations': {'layer': [0.0]}}
    """
    kinds, display = export_kinds(export), Progress(progress)
    out = _default_folder(subject, "sensitivity") if out is None else out
    folder = Folder(out, "sensitivity", _OUTPUTS)
    on_text = TextOptions(text, tokens, field, dtype, context, bos)
    on_function = _FunctionOptions(args, None, damage, is_searched=False)
    with display.bar(_READING):
        target = _target(subject, None, folder.path, on_text, overrides, on_function)
        spaces = spaces_to_scan(target, roles, formats, scan)
    with _scanner(target, scan, folder, display) as scanner:
        results = scanner.sensitivity(spaces)
        results.finding = sensitivity_finding(results.sensitivity)

        from gfjax.reports.html.search_page import search_page

        with display.bar(_WRITING):
            folder.publish(search_page(results), kinds, display.say)
    return shown(results)


def _limit(subject: SubjectLike, **budgets: float | None) -> Limit:
    given = [key for key, value in budgets.items() if value is not None]
    if len(given) != 1:
        kinds = "`max_loss=` for a config, `max_kl=` for a pretrained model"
        if callable(subject):
            kinds = "`max_kl=` for logits, `max_loss=` for a loss, `max_damage=` for any result"
        raise GfjaxError(f"give one budget: {kinds}, or `max_mb=` for a size")
    (key,) = given
    return Limit(key, positive(f"`max_{key}=`", budgets[key]))


def _cost_under(limit: Limit, cost: str | None) -> str:
    if limit.of != "mb":
        return "bits" if cost is None else cost
    if cost not in (None, "weight-bytes"):
        raise GfjaxError("`max_mb=` limits the size and minimises the damage; leave `cost=` out")
    return "weight-bytes"


@contextlib.contextmanager
def _scanner(
    target: SearchTarget, scan: str, folder: Folder, display: Progress
) -> Iterator[Scanner]:
    """Holds the folder, in which the scanner keeps its measurements."""
    with folder.held(display.say):
        if target.training:
            folder.renew(display.say)
        folder.record({})
        scanner = Scanner(target, scan, display)
        stored = functools.partial(StoredEntries, folder.path, target)
        yield scanner._replace(entries_of=stored) if target.is_storable else scanner


def _target(
    subject: SubjectLike,
    measure: str | None,
    out: Path,
    on_text: TextOptions,
    overrides: Sequence[str],
    on_function: _FunctionOptions,
    passes: _Passes | None = None,
) -> SearchTarget:
    if jax.process_count() > 1:
        raise GfjaxError("a search runs in one process; start it without jax.distributed")
    is_model = measure == "kl" or (measure is None and on_text.text is not None)
    kind = "a function" if callable(subject) else "a pretrained model" if is_model else "a config"
    args, held_out, damage, is_searched = on_function
    by_kind = {
        "a pretrained model": on_text._asdict() | {"calibration": passes},
        "a function": {"args": args, "held_out": held_out, "damage": damage},
        "a config": {"overrides": overrides or None},
    }
    rule = (
        "A config takes `max_loss=`, and a pretrained model `max_kl=` and `text=`. "
        "For either, `max_mb=` may be the budget instead"
    )
    for owner, options in by_kind.items():
        for key, value in options.items():
            if value is not None and owner != kind:
                raise GfjaxError(f"`{key}=` has no meaning for {kind}. {rule}")
    if callable(subject):
        return Function(subject, args, held_out or (), measure, damage, is_searched=is_searched)
    if measure == "damage":
        raise GfjaxError(f"`max_damage=` is for a function. {rule}")
    if not is_model:
        return Trained(load_config(subject, overrides or (), needs_arms=False), out, run)
    if on_text.text is None or isinstance(subject, Mapping):
        raise GfjaxError(f"a KL is measured on a pretrained model and a text. {rule}")
    return OnTextWithPasses(subject, on_text, *passes) if passes else OnText(subject, on_text)


def _default_folder(given: SubjectLike, command: str) -> Path:
    is_path = not callable(given) and not isinstance(given, Mapping)
    name = Path(str(given)).name if is_path else getattr(given, "__name__", type(given).__name__)
    name = re.sub(r"[^\w.-]|\.ya?ml$", "", name)
    return Path("runs", f"{name}-{command}")
