"""`Plan`: a policy resolved against the layers of one model."""

import bisect
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from gfjax.adders.accumulator import Accumulator
from gfjax.display import Displayed, Rows, View
from gfjax.errors import GfjaxError, located, nearest
from gfjax.formats.catalogue import SIGNED_E8M0
from gfjax.policy.cost import Work
from gfjax.policy.evidence import (
    INFERENCE,
    PASSES,
    TRAINING,
    Evidence,
    Purpose,
    idle_requests,
    matmul_roles,
    requests,
)
from gfjax.policy.paths import any_block, block_indices, lineage, name_group
from gfjax.policy.policy import Policy, span_text, within
from gfjax.policy.precision import BACKWARD_MATMULS, ROLES, SETTINGS, SHORTHANDS, STORED, Precision
from gfjax.policy.rounders import Rounders
from gfjax.policy.smoothing import refuse_without_factors
from gfjax.rounding.bits import Int32
from gfjax.rounding.quantizer import FLOAT32, Quantizer

# In float32, step / steps may fall just short of a phase's start: XLA multiplies by 1 / steps.
_SLACK = 1 - 2**-22
T = TypeVar("T")
Time = float | jax.Array  # step / steps
Stretch = tuple[float, float, Precision]
_WITHOUT_OPERANDS = (
    *("embed", "positions", "rope", "softcap", "softmax", "gelu", "silu", "relu"),
    *("norm", "q_norm", "k_norm", "post_norm"),
)


@dataclass(frozen=True, repr=False)
class Plan(Displayed):
    """Each layer's precision in each phase of a run, with the evidence of what that rounds.

    It prints as a table of what is really rounded, and serves wherever a policy does. Its `repr`
    leaves out the middle of a long table, and `print` shows all of it.
    """

    starts: tuple[float, ...]  # the time at which each phase begins
    layers: dict[str, tuple[Precision, ...]]
    policy: Policy
    blocks: tuple[int, ...]  # each layer's
    # Where the model's own layers do not hold them: each parameter's name and block, or those of
    # each layer that it stacks.
    weights: Mapping[str, Sequence[tuple[str, int]]] = field(default_factory=dict, kw_only=True)
    # The axis along which they are stacked, where it is not 0: None if unknown, ~axis if reversed.
    stack_axes: Mapping[str, int | None] = field(default_factory=dict, kw_only=True)
    unreached: tuple[str, ...] = field(default=(), kw_only=True)  # operations that stay unrounded
    notes: tuple[str, ...] = field(default=(), kw_only=True)
    # By layer and role, the names of the operations other than matmuls that it would round.
    operations: Mapping[str, Mapping[str, set[str]]] = field(default_factory=dict, kw_only=True)
    evidence: Evidence | None = field(default=None, kw_only=True)
    purpose: Purpose = field(default=PASSES, kw_only=True)

    def __post_init__(self) -> None:
        for path, row in self.layers.items():
            if len({precision.changes.get("smooth") for precision in row}) > 1:
                raise GfjaxError(
                    f"in {path or 'the model'}, `smooth` changes with time, though it is made once "
                    "for a trained model; give it a rule with no `time`"
                )
            if self.purpose == TRAINING:  # before any other arm is trained
                refuse_without_factors(row[0].smooth)
            for precision, work in itertools.product(row, self._works(path)):
                with located(path or "the model"):
                    _check_adders(precision, work, backward=self.purpose == TRAINING)

    @staticmethod
    def of(
        policy: Policy,
        paths: Sequence[str],
        blocks: Sequence[int] | None = None,
        *,
        stored: bool = False,
        **facts: Any,
    ) -> "Plan":
        """Resolves a policy for these layers, which are in the order that they run.

        A rule for stored values alone must fit only where the paths are those of `stored` values.
        """
        blocks = block_indices(paths) if blocks is None else blocks
        count = max(blocks) + 1
        depths = {path: block / count for path, block in zip(paths, blocks, strict=True)}
        _check_fit(policy if stored else policy.about(set(SETTINGS) - set(STORED)), depths, count)
        times = sorted({0.0, *(edge for rule in policy.rules for edge in rule.time)} - {1.0})
        starts: list[float] = []
        phases: list[list[Precision]] = []
        for time in times:
            phase = [policy.precision(path, depth=d, time=time) for path, d in depths.items()]
            for path, precision in zip(paths, phase, strict=True):
                with located(path or "the model"):
                    precision.check_whole()
            if not phases or phase != phases[-1]:
                starts.append(time)
                phases.append(phase)
        layers = dict(zip(paths, zip(*phases, strict=True), strict=True))
        return Plan(tuple(starts), layers, policy, tuple(blocks), **facts)

    @property
    def depths(self) -> dict[str, float]:
        count = max(self.blocks) + 1
        return {path: block / count for path, block in zip(self.layers, self.blocks, strict=True)}

    def phase(self, time: Time) -> int:
        """The index of the phase in force."""
        if not 0 <= time <= 1:
            raise GfjaxError(f"time is step / steps, from 0 to 1; got {time}")
        slack = 1 if isinstance(time, int | float) else _SLACK
        return sum(bool(time >= start * slack) for start in self.starts[1:])

    def phase_ends(self, steps: int) -> list[int]:
        """For each phase, the first step after it. Steps count from 0."""
        firsts = [bisect.bisect_left(range(steps), t, key=lambda i: i / steps) for t in self.starts]
        return [*firsts[1:], steps]

    @property
    def spans(self) -> list[tuple[float, float]]:
        return list(itertools.pairwise([*self.starts, 1.0]))

    def _stretches(self, path: str) -> tuple[Stretch, ...]:
        """(start, end, precision) for each time that this layer's precision stays the same."""
        stretches = []
        phases = zip(self.spans, self.layers[path], strict=True)
        for precision, group in itertools.groupby(phases, lambda phase: phase[1]):
            spans = [span for span, _ in group]
            stretches.append((spans[0][0], spans[-1][1], precision))
        return tuple(stretches)

    def at(
        self,
        time: Time,
        compile: Callable[[Precision], T],
        choose: Callable[..., T],
        among: Sequence["Plan"] = (),
    ) -> dict[str, T]:
        """Each layer's precision at a time that may be traced, as run-time data, not yet seeded.

        Given `among`, one program serves any plan that takes each layer from one of those.
        """
        index: Int32 = -1
        if isinstance(time, jax.core.Tracer):
            schedules = self.layers
            index = sum(jnp.int32(time >= start * _SLACK) for start in self.starts[1:])
        else:
            phase = self.phase(time)
            schedules = {
                path: (*(other.layers[path][-1] for other in among), row[phase])
                for path, row in self.layers.items()
            }
        compile = functools.cache(compile)
        compiled = functools.cache(lambda row: choose([compile(each) for each in row], index))
        return {path: compiled(row) for path, row in schedules.items()}

    def rounders(
        self, time: Time, *, shared: bool = True, among: Sequence["Plan"] = ()
    ) -> dict[str, Rounders]:
        """The roles that act during a pass. See `Rounders.of` for `shared`."""
        return self.at(time, functools.partial(Rounders.of, shared=shared), Rounders.choose, among)

    def summary(self) -> list[tuple[str, str, str]]:
        """Rows of (layers, time, precision), with layers that go together named together."""
        groups: dict[tuple[Stretch, ...], list[str]] = {}
        for path in self.layers:
            groups.setdefault(self._stretches(path), []).append(path)
        names = {key: name_group(paths, list(self.layers)) for key, paths in groups.items()}
        longest = max(names, key=lambda key: len(names[key]))
        if len(names[longest]) > 40:
            del names[longest]
            names[longest] = "the rest"
        rows = [
            ("" if i else name, span_text(start, end), str(precision))
            for stretches, name in names.items()
            for i, (start, end, precision) in enumerate(stretches)
        ]
        return rows + [  # rules that name single parameters, such as "*.bias"
            (rule.layers, span_text(*rule.time), str(rule.precision))
            for rule in self.policy.about(STORED).rules
            if not any(map(rule.matches, self.layers))
        ]

    def _acting(self, path: str, precision: Precision) -> Precision:
        """Without what the layer has no use for."""
        if self.evidence is None:
            return precision
        useful = self.evidence.roles_under(precision, path) | set(STORED)
        idle = {
            role for roles in requests(precision).values() if not roles & useful for role in roles
        }
        return Precision(**{k: v for k, v in precision.settings.items() if k not in idle})

    def _works(self, path: str) -> Sequence[Work]:
        return self.evidence.workload.get(path, ()) if self.evidence else ()

    def _matmul(self, path: str, precision: Precision) -> str:
        """Which operand is the weight, and what rounds each one, in turn."""

        def operand(role: str, cached: str = "") -> str:
            steps = [getattr(precision, each) for each in (cached, role) if each]
            formats = ", then ".join(map(str, filter(None, steps))) or "fp32"
            return f"{role.removesuffix('s')} ({formats})"

        each = (
            f"{operand(w.left)} @ {operand(w.right, w.cached)}"
            + _describe_adders(precision, w, backward=self.purpose != INFERENCE)
            for w in self._works(path)
        )
        return "; ".join(dict.fromkeys(each))

    def matmuls(self) -> list[tuple[str, str, str]]:
        """Rows of (layers, time, matmul), with layers that go together named together."""
        groups: dict[tuple[str, str], list[str]] = {}
        for path in filter(self._works, self.layers):
            for start, end, precision in self._stretches(path):
                key = span_text(start, end), self._matmul(path, precision)
                groups.setdefault(key, []).append(path)
        return [(name_group(paths, list(self.layers)), *key) for key, paths in groups.items()]

    def reach(self) -> float:
        """The share of forward multiply-adds that lie in matmuls with a rounded operand or sum."""
        reached, total = 0.0, self.evidence.other_multiply_adds if self.evidence else 0
        for path, row in self.layers.items():
            for work in self._works(path):
                roles = matmul_roles(work.left, work.right) - {"outputs", "smooth"} | {work.cached}
                phases = zip(self.spans, row, strict=True)
                time = sum(end - start for (start, end), p in phases if roles & p.changes.keys())
                reached, total = reached + time * work.multiply_adds, total + work.multiply_adds
        return reached / total if total else 0.0

    def left_in_float32(self) -> list[str]:
        """Each role with the layers where it never rounds, and the parameters that nothing does."""
        if self.evidence is None:
            return []
        found, useful = [], self.evidence.roles_under
        rounded = {
            path: {role for q in row for role in q.changes.keys() & useful(q, path)}
            for path, row in self.layers.items()
        }
        for role in (*SHORTHANDS["compute"], "arithmetic", "accumulator"):
            able = [path for path in self.layers if role in self.evidence.roles[path]]
            if left := [path for path in able if role not in rounded[path]]:
                found.append(role if left == able else f"{role} in {name_group(left, able)}")
        uses = self.evidence.uses
        stored = self.policy.about(self.purpose.stored).about(["params"]).rules
        tables = {
            path
            for path, use in self.evidence.lookups.items()
            if any("embeddings" in rounded.get(layer, ()) for layer in use.layers)
        }
        unused = [path for path in uses if not uses[path] and path not in tables]
        if others := [path for path in unused if not any(rule.matches(path) for rule in stored)]:
            found.append(f"the parameters {name_group(others, [*uses, '?'])}")
        return found

    def _float32_operations(self) -> list[str]:
        """Names those whose results no role rounds, and the policy that would round everything."""
        left = {
            name
            for path, by_role in self.operations.items()
            for name in by_role.get("arithmetic", ())
            if not any("arithmetic" in each.changes for each in self.layers[path])
        }
        if not left:
            return []
        precisions = {each for row in self.layers.values() for each in row}
        formats = {each.changes.get(role) for each in precisions for role in SHORTHANDS["compute"]}
        fix = "set `arithmetic` and `accumulator` too"
        if len(formats) == 1 and (q := formats.pop()) and str(q) == q.format.name:
            fix = f'use gf.Precision("{q}", arithmetic="{q}", accumulator="{q}")'
        return [
            f"operations that stay float32: {', '.join(sorted(left))}. To round them all, {fix}"
        ]

    def remarks(self) -> list[str]:
        """What follows the table."""
        if self.evidence is None:
            return []
        left = [f"left in float32: {'; '.join(left)}"] if (left := self.left_in_float32()) else []
        reach = f"the policy reaches {self.reach():.1%} of the multiply-adds"
        return [
            *left,
            *self._float32_operations(),
            reach,
            *(f"note: {note}" for note in self.notes),
        ]

    def __str__(self) -> str:
        return self._full()

    def _view(self) -> View:
        rows = []
        for path, depth in self.depths.items():
            for i, (start, end, p) in enumerate(self._stretches(path)):
                layer = ("", "") if i else (path, f"{depth:.3g}")
                shown = str(self._acting(path, p)), self._matmul(path, p)
                rows.append((*layer, span_text(start, end), *shown))
        table = Rows(("layer", "depth", "time", "precision", "matmul"), rows, range(5))
        return [table, *self.remarks(), *(f"warning: {w}" for w in self.warnings())]

    def as_data(self) -> dict[str, list[dict[str, Any]]]:
        """For each layer, a list of times with the name of each role's format."""
        return {
            path: [
                {"time": [start, end]}
                | dict.fromkeys(ROLES[: ROLES.index("keys")], "fp32")
                | {k: v if isinstance(v, bool) else str(v) for k, v in p.settings.items()}
                for start, end, p in self._stretches(path)
            ]
            for path in self.layers
        }

    def evidence_as_data(self) -> dict[str, Any]:
        matmuls = [
            dict(zip(("layers", "time", "matmul"), row, strict=True)) for row in self.matmuls()
        ]
        return {
            "matmuls": matmuls,
            "left_in_float32": self.left_in_float32(),
            "reach": self.reach(),
            "notes": list(self.notes),
            "warnings": self.warnings(),
        }

    def _where(self, layers: list[str]) -> str:
        return name_group(layers, list(self.layers), "every layer")

    def warnings(self) -> list[str]:
        """Where the policy will not do what it seems to say, and then the `caveats`."""
        named = (q for rule in self.policy.rules for q in rule.precision.roles.values())
        misnamed = [SIGNED_E8M0] if any(str(q).partition("/")[0] == "e8m0" for q in named) else []
        return misnamed + self.shortfalls() + self.caveats()

    def shortfalls(self) -> list[str]:
        """Each of these is a `PolicyWarning` once the plan is used."""
        found = []
        if unreached := ", ".join(self.unreached):
            found.append(f"the policy does not reach {unreached}: that runs unrounded")
        if (evidence := self.evidence) is None:
            return found
        if any(requests(rule.precision) for rule in self.policy.rules):
            found += evidence.doubts
        if evidence.fallback and any(
            "outputs" in rule.precision.changes for rule in self.policy.rules
        ):
            found.append(evidence.fallback)
        found += idle_requests(self.policy, self.depths, evidence, self.purpose)

        def where(layers: Iterable[str], test: Callable[[Precision], object]) -> list[str]:
            return [layer for layer in layers if any(map(test, self.layers[layer]))]

        unlike = where(
            evidence.suspects, lambda p: (p.weights or FLOAT32) != (p.activations or FLOAT32)
        )
        if unlike:
            found.append(
                f"in {self._where(unlike)}, {evidence.suspects[unlike[0]]} "
                "takes the `activations` role. If it is a weight, pass it in an argument that "
                "`weight_argnums` names, as in weight_argnums=(0, 1)"
            )
        if custom := where(
            evidence.custom, lambda p: p.changes.keys() & {"backward", *BACKWARD_MATMULS}
        ):
            found.append(
                f"in {self._where(custom)}, a custom derivative rule does the "
                "backward matmuls, which `backward`, `input_grad` and `weight_grad` do not reach"
            )
        if fixed := where(
            evidence.custom, lambda p: any(getattr(q, "learnable", None) for q in p.roles.values())
        ):
            found.append(
                f"in {self._where(fixed)}, a custom derivative rule gives a "
                "scale or a learned format no gradient"
            )
        return list(dict.fromkeys(found))

    def caveats(self) -> list[str]:
        """What is simulated faithfully, and yet may mislead."""
        leaky = [path for path, row in self.layers.items() if any(_leaks(path, p) for p in row)]
        if not leaky:
            return []
        return [
            f"in {self._where(leaky)}, positions share a scale, so later "
            "tokens can affect earlier ones, as they do on such hardware"
        ]


def matmuls_of(
    precision: Precision, work: Work, backward: bool
) -> Iterator[tuple[str, Accumulator | None, Quantizer, Quantizer]]:
    """The name, adder and operands of each of a layer's three matmuls."""
    precision = precision.keeping_scales_apart()
    changes, formats = precision.changes, precision.operands()
    left, right = (formats.get(role, FLOAT32) for role in (work.left, work.right))
    yield "forward", precision.accumulator, left, right
    for role, other in ((work.left, work.right), (work.right, work.left)) if backward else ():
        name = "weight_grad" if role == "weights" else "input_grad"
        own = changes.get(name, precision)
        formats = own.operands(precision if "backward" in changes else None)
        yield name, own.accumulator, formats["gradients"], formats.get(other, FLOAT32)


def _check_adders(precision: Precision, work: Work, *, backward: bool) -> None:
    """Refuses operands that an adder cannot take."""
    if not precision.takes_elements:
        return
    for name, accumulator, left, right in matmuls_of(precision, work, backward):
        if accumulator:
            with located(f"the {name} matmul"):
                accumulator.spelled_out(left, right)


def _describe_adders(precision: Precision, work: Work, *, backward: bool) -> str:
    """What follows a matmul in a plan: its adder, and each backward one that differs."""
    if not precision.takes_elements:
        return ""
    found = []
    for name, accumulator, left, right in matmuls_of(precision, work, backward):
        try:
            adder = accumulator.spelled_out(left, right) if accumulator else "fp32"
            found.append((name, f"summed in {adder}"))
        except GfjaxError:
            found.append((name, f"refused, for {left} × {right}"))
    (_, forward), *rest = dict.fromkeys(found)
    return ", ".join(["", forward, *(f"{name} {how}" for name, how in rest if how != forward)])


def _leaks(path: str, precision: Precision) -> bool:
    activations, outputs = (q and q.scale for q in (precision.activations, precision.outputs))
    name = path.rpartition(".")[2]
    if name in _WITHOUT_OPERANDS:
        activations = None
    # Attention's second matmul sums over positions, so its blocks run along them.
    over_positions = (
        activations
        and not (activations.history or activations.is_given)
        and re.match(r"mix$|matmul\d", name)
    )
    cached = {"scores": precision.keys, "mix": precision.values}.get(name)
    scales = (activations, outputs, cached and cached.scale)
    return bool(over_positions) or any(s and s.spans_vectors for s in scales)


def _check_fit(policy: Policy, depths: dict[str, float], blocks: int) -> None:
    if policy.blocks not in (None, blocks):
        raise GfjaxError(
            f"per_block has {policy.blocks} entries, but the model has {blocks} blocks; "
            "give one entry for each block"
        )
    for rule in policy.rules:
        matched = [depth for path, depth in depths.items() if rule.matches(path)]
        if rule.optional:
            continue
        if not matched:
            names = dict.fromkeys(name for path in depths for name in lineage(path))
            globs = map(any_block, names)
            choices = dict.fromkeys(names if re.search(r"\d", rule.layers) else [*globs, *names])
            raise GfjaxError(
                f"the glob {rule.layers!r} matches no layer; the nearest names are "
                f"{nearest(rule.layers, choices, 3)}. Fix it, or mark the rule optional"
            )
        if not any(within(depth, rule.depth) for depth in matched):
            raise GfjaxError(
                f"no layer that {rule.layers!r} matches has a depth in {list(rule.depth)}: they "
                f"lie at {', '.join(f'{d:.3g}' for d in sorted(set(matched)))}. "
                "Widen the range, or mark the rule optional"
            )
