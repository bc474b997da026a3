"""`search` and `sensitivity`: from what was asked to the files in a folder."""

import collections
import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from gfjax.analysis.fisher import SERVED_ROLES
from gfjax.analysis.roles import Candidate, roles_in
from gfjax.errors import GfjaxError, check_choice, located, warn_of
from gfjax.files import PathLike
from gfjax.policy import Policy
from gfjax.policy.export import policy_file
from gfjax.policy.yaml import parse_yaml
from gfjax.progress import Progress
from gfjax.reports.display import shown
from gfjax.reports.searches import sensitivity_finding, summarise
from gfjax.results.scores import Measure, RoleScan, ScanResults, Sensitivity
from gfjax.runner.commands.run import run
from gfjax.runner.config.schema import export_kinds, positive
from gfjax.runner.model.experiment import load_config
from gfjax.runner.store.folder import Folder, environment
from gfjax.runner.store.journal import Journal
from gfjax.runner.training.search_target import Trained
from gfjax.search.algorithm import Search
from gfjax.search.function import Arguments, Function
from gfjax.search.scans import GradientScan, NoiseScan, SensitivityScan
from gfjax.search.schedules import SIZED, Schedule, SearchSpace, counted_format
from gfjax.search.target import QUICK, SearchTarget
from gfjax.search.text import OnText

_OUTPUTS = ("results.json", "report.html")
_SCANS = ("auto", "direct", "gradient", "estimate")
LADDER = (
    *("mxfp4", "mxfp6_e2m3", "mxfp8", "mxint8", "mxgf10", "mxgf12"),
    *("gf14", "fp16", "gf16", "bf16", "gf20", "fp32"),
)
# For the roles that round single numbers, and so can have no scale.
PLAIN_LADDER = ("e5m2", "e5m4", "e5m6", *LADDER[-6:])
TOKENS = 6144
SubjectLike = PathLike | Mapping[str, object] | Callable[..., object]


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
    cost: str = "bits",
    field: str | None = None,
    bos: bool | None = None,
    dtype: str | None = None,
) -> dict[str, Any]:
    """Finds the per-layer schedule with the fewest bits within a budget, and verifies it.

    It writes policy.yaml, results.json and report.html. Where nothing meets the budget, `met` is
    false and closest.yaml takes the place of policy.yaml. A repeated search resumes.

    Args:
        subject: A config, with `max_loss`; a pretrained model, with `text` and `max_kl`; or
            anything that `gf.simulate` accepts, with `args` and either budget.
        out: The folder to write to. By default `runs/NAME-search`.
        max_kl: The KL from float32 that is allowed, in nats. A function must return logits.
        max_loss: For a config, by how much the loss after training may exceed the first arm's.
            For a function that returns one number, by how much that may change.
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
        cost: What to minimise. `bits` is the operands' mean width over the multiply-adds.
            `weight-bytes` is the model's size, and `bits` is then the mean over its parameters.
        field, bos, dtype: As for `evaluate`.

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
    if (max_kl is None) == (max_loss is None):
        raise GfjaxError(
            "give one budget: --max-loss for a config, or --max-kl for a pretrained model"
        )
    measure: Measure = "loss" if max_kl is None else "kl"
    budget, kinds = positive(f"max_{measure}", max_kl or max_loss or 0), export_kinds(export)
    out = default_folder(subject, "search") if out is None else out
    folder = Folder(out, "search", _OUTPUTS, either=("policy.yaml", "closest.yaml"))
    given: dict[str, object] = {"text": text, "tokens": tokens, "context": context, "args": args}
    given |= {"held_out": held_out or None, "overrides": overrides or None, "field": field}
    given |= {"bos": bos, "dtype": dtype}
    check_choice("cost", cost, ("bits", "weight-bytes"))
    if role is None:
        role = "matmul" if cost == "bits" else SIZED
    found, display = subject_of(subject, measure, given, folder.path), Progress(progress)
    is_for_inference = cost == "weight-bytes" or not found.training
    space = found.space(role, formats_of(found, formats, [role], is_for_inference), searched=True)
    space = space if cost == "bits" else found.by_size(space)
    _check_scan(found, scan, [role])
    found.share_program(
        list(map(space.policy, [*map(space.uniform, space.formats), space.golden()]))
    )

    with _scanning(found, space, scan, folder, display) as (scanned, journal):
        searching = Search(scanned, budget, found.effort, journal.trial, journal.verify)
        winner = searching.run()
        found.leave_evidence(space.policy(winner.schedule))
        plan = found.resolve(space.policy(winner.schedule)).plan
        scans = _scan_results(found, space, {role: scanned.as_data()})

        def size(schedule: Schedule) -> int:
            return found.resolve(space.policy(schedule)).weight_bytes(found.params)

        results = summarise(
            searching, winner, measure, plan, scans, None if cost == "bits" else size
        )

        from gfjax.reports.html.search_page import search_page

        name = "policy.yaml" if results.met else "closest.yaml"
        policy = policy_file(results.policy, f"{found.name}: {results.finding}")
        search_page(results, plan).publish(folder, kinds, display, **{name: policy})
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
    kinds, roles = export_kinds(export), items_of(roles)
    out = default_folder(subject, "sensitivity") if out is None else out
    folder = Folder(out, "sensitivity", _OUTPUTS)
    given: dict[str, object] = {"text": text, "tokens": tokens, "context": context, "args": args}
    given |= {"field": field, "overrides": overrides or None, "bos": bos, "dtype": dtype}
    found, display = subject_of(subject, None, given, folder.path), Progress(progress)
    candidates = formats_of(found, formats, roles, not found.training)
    spaces = [found.space(role, candidates, searched=False) for role in roles]
    if not spaces:
        raise GfjaxError("name at least one role, such as weights")
    _check_scan(found, scan, roles)
    # One program for all the roles: each policy has them all in one format.
    found.share_program([Policy(*(s.policy(s.uniform(q)) for s in spaces)) for q in candidates])
    scans = {}
    for space in spaces:
        with _scanning(found, space, scan, folder, display) as (scanned, _):
            scans[space.role] = scanned.as_data()

    from gfjax.reports.html.search_page import search_page

    results = _scan_results(found, spaces[0], scans)
    with folder.held(display.say):
        search_page(results).publish(folder, kinds, display)
    return shown(results)


def _check_scan(subject: SearchTarget, scan: str, roles: Sequence[str]) -> None:
    check_choice("scan", scan, _SCANS)
    for role in roles if scan == "gradient" else ():
        subject.check_predicts(role)


def _new_scan(
    subject: SearchTarget, space: SearchSpace, scan: str, journal: Journal
) -> SensitivityScan:
    if scan == "auto":
        is_quick = len(space.layers) * len(space.formats) * subject.probe_work <= QUICK
        is_served = subject.measure == "kl" and space.role in (*SERVED_ROLES, SIZED)
        # A search that is under way goes on as it began, and so comes to the same answer.
        by_gradient = is_served and not journal.began_without_gradients
        scan = "direct" if is_quick else "gradient" if by_gradient else "estimate"
    if scan == "gradient":
        return GradientScan(space, journal.probe, journal.predict)
    return (SensitivityScan if scan == "direct" else NoiseScan)(space, journal.probe)


@contextlib.contextmanager
def _scanning(
    subject: SearchTarget, space: SearchSpace, scan: str, folder: Folder, display: Progress
) -> Iterator[tuple[SensitivityScan, Journal]]:
    """Holds the folder, and makes the measurements that every use of a scan begins with."""
    counts: collections.Counter[str] = collections.Counter()
    narrowest = min(space.formats, key=lambda candidate: counted_format(candidate).format.bits)
    plan = subject.resolve(space.policy(space.uniform(narrowest))).plan
    warn_of(plan.shortfalls())
    with folder.held(display.say), display.bar(space.role, len(space.layers)) as advance:

        def note() -> str:
            return ", ".join(f"{name} {count}" for name, count in counts.items())

        def on_step(kind: str) -> None:
            counts[kind] += 1
            advance(None, note())
            if kind != "probe" or counts[kind] % 50 == 1:
                display.log(f"{space.role}: {kind} {counts[kind]}")

        if subject.training:
            folder.renew(display.say)
        folder.record({})
        journal = Journal(folder.path, subject, space, on_step)
        if len(journal):
            display.say(f"Reusing {len(journal)} stored measurement(s).")
        scanned = _new_scan(subject, space, scan, journal)
        scanned.begin(lambda done: advance(done, note()))
        yield scanned, journal


def _scan_results(
    target: SearchTarget, space: SearchSpace, scans: Mapping[str, object]
) -> ScanResults:
    sensitivity = Sensitivity(
        measure=target.probed,
        formats=list(map(str, space.formats)),
        roles={role: RoleScan.model_validate(scan) for role, scan in scans.items()},
    )
    return ScanResults(
        name=target.name,
        task=target.task,
        bos=target.bos,
        seen=target.seen,
        unseen=target.unseen,
        finding=sensitivity_finding(sensitivity),
        sensitivity=sensitivity,
        **environment(),
    )


def subject_of(
    given: SubjectLike, measure: str | None, options: dict[str, Any], out: Path
) -> SearchTarget:
    if jax.process_count() > 1:
        raise GfjaxError("a search runs in one process; start it without jax.distributed")
    is_model = measure == "kl" or (measure is None and options["text"] is not None)
    kind = "a function" if callable(given) else "a pretrained model" if is_model else "a config"
    own = {
        "a function": ("args", "held_out"),
        "a pretrained model": ("text", "tokens", "context", "field", "bos", "dtype"),
        "a config": ("overrides",),
    }
    rule = "A config takes --max-loss, and a pretrained model --max-kl and --text"
    for key, value in options.items():
        if value is not None and key not in own[kind]:
            raise GfjaxError(f"`{key}` has no meaning for {kind}. {rule}")
    if callable(given):
        return Function(given, options["args"], options.get("held_out") or (), measure)
    if not is_model:
        return Trained(load_config(given, options["overrides"] or (), needs_arms=False), out, run)
    if options["text"] is None or isinstance(given, Mapping):
        raise GfjaxError(f"a KL is measured on a pretrained model and a text. {rule}")
    tokens = TOKENS if options["tokens"] is None else options["tokens"]
    reading = {key: options[key] for key in ("context", "field", "bos", "dtype")}
    return OnText(given, options["text"], tokens, **reading)


def items_of(given: Iterable[Any]) -> list[Any]:
    """Items, each of which may be several with commas between."""
    items = []
    for item in [given] if isinstance(given, str) else given:
        if not isinstance(item, str):
            items.append(item)
        elif any(bracket in item for bracket in "{["):
            items += parse_yaml(item if item.lstrip().startswith("[") else f"[{item}]")
        else:
            items += item.replace(",", " ").split()
    return [item for i, item in enumerate(items) if item not in items[:i]]


def formats_of(
    subject: SearchTarget,
    given: Sequence[object] | None,
    roles: list[str],
    is_for_inference: bool = False,
) -> list[Candidate]:
    # Training stores any tensor in blocks along its last axis. A matmul sums over another.
    stores_kernels = is_for_inference and any("params" in roles_in(role) for role in roles)
    if given is None:
        is_plain = stores_kernels or "accumulator" in roles or "arithmetic" in roles
        given = PLAIN_LADDER if is_plain else LADDER
    with located("formats"):
        read = (
            subject.syntax.adder_candidate if roles == ["accumulator"] else subject.syntax.quantizer
        )
        formats: list[Candidate] = list(dict.fromkeys(map(read, items_of(given))))
        names = collections.Counter(map(str, formats))
        if not formats:
            raise GfjaxError("name at least one, as in --formats mxfp8,gf16,fp32")
        if twice := [name for name, count in names.items() if count > 1]:
            raise GfjaxError(f"two different formats are named {twice[0]!r}; rename one")
        for each in map(counted_format, formats) if stores_kernels else ():
            if each.scale and each.scale.block != "tensor":
                raise GfjaxError(
                    f"under `params`, the scale blocks of {each} would run across a kernel's "
                    "outputs, and not along what its matmul sums; use the roles `weights` and "
                    "`embeddings`, as `search --cost weight-bytes` does with no --role"
                )
    return formats


def default_folder(given: SubjectLike, command: str) -> Path:
    is_path = not callable(given) and not isinstance(given, Mapping)
    name = Path(str(given)).name if is_path else getattr(given, "__name__", type(given).__name__)
    name = re.sub(r"[^\w.-]|\.ya?ml$", "", name)
    return Path("runs", f"{name}-{command}")
