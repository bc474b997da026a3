"""`SearchSpace`: the schedules that a search chooses among, their prices, and their policies."""

import collections
import dataclasses
import functools
import glob
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any

from gfjax.analysis.roles import Candidate, precision_of, roles_in, without_gptq
from gfjax.policy import Policy, Precision, Rule
from gfjax.policy.cost import Work, Workload, multiply_adds
from gfjax.policy.export import as_data, roles_as_data
from gfjax.policy.paths import any_block
from gfjax.policy.precision import OPERANDS
from gfjax.rounding.quantizer import FLOAT32, Quantizer

Schedule = tuple[Candidate, ...]  # one for each of a space's layers
SIZED = "weights,embeddings"  # one role to a search: each layer takes whichever of the two it has


def needs_data(candidate: Candidate) -> bool:
    """Whether it takes statistics from a calibration text."""
    formats = candidate.operands().values() if isinstance(candidate, Precision) else [candidate]
    quantizers = [each for each in formats if isinstance(each, Quantizer)]
    return any(q.rounding == "gptq" or (q.scale and q.scale.is_calibrated) for q in quantizers)


def counted_format(candidate: Candidate) -> Quantizer:
    """The format whose bits count. An adder's is that of its total."""
    if isinstance(candidate, Quantizer):
        return candidate
    precision = precision_of("accumulator", candidate)
    adder, operands = precision.accumulator, precision.operands()
    assert adder is not None
    if adder.takes_elements and not adder.sums_reductions:
        return adder.spelled_out(operands["activations"], operands["weights"]).format
    return adder.format


@dataclasses.dataclass(frozen=True)
class SearchSpace:
    """One role, with a choice of formats for each layer. All else is float32.

    For a role that sets operands, a schedule's bits are the `bits` of every report. Other roles
    leave those at 32, so their own mean width is counted instead, with the same weights.
    Under the cost `weight-bytes`, they are the mean over the parameters, and so measure the size.
    """

    role: str
    formats: tuple[Candidate, ...]
    layers: tuple[str, ...]  # that are chosen for
    depths: Mapping[str, float]  # of every layer that a rule could match
    workload: Workload
    training: bool
    cost: str = "bits"  # what is minimised
    # For any other cost: by format and layer, what it adds to the price. Under None, all the rest.
    prices: Mapping[Candidate, Mapping[str | None, Fraction]] | None = None
    # With `embeddings`: the roles that each layer has, and the layer whose weight it looks up.
    roles: Mapping[str, frozenset[str]] = dataclasses.field(default_factory=dict)
    tied: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def _width(self, work: Work, candidate: Candidate) -> Fraction:
        if roles_in(self.role) & set(OPERANDS):
            return work.bits(precision_of(self.role, candidate), training=self.training)
        return Fraction(counted_format(candidate).bits_per_element(max(work.summed, 1)))

    @functools.cached_property
    def _bits_of(self) -> Callable[[str, Candidate], Fraction]:
        total = multiply_adds(self.workload) or 1

        @functools.cache
        def bits_of(layer: str, candidate: Candidate) -> Fraction:
            works = self.workload.get(layer, ())
            bits = sum((w.multiply_adds * self._width(w, candidate) for w in works), Fraction())
            return bits / total

        return bits_of

    def share(self, layer: str, candidate: Candidate) -> Fraction:
        """What a layer in a format adds to a schedule's price."""
        if self.prices is None:
            return self._bits_of(layer, candidate)
        return self.prices[candidate].get(layer, Fraction())

    def price(self, schedule: Schedule) -> float:
        """Its bits, its area or its energy, as `cost` says."""
        if self.prices is None:
            return self.bits(schedule)
        rest = self.prices[self.formats[0]].get(None, 0)
        return float(rest + sum(map(self.share, self.layers, schedule)))

    def bits(self, schedule: Schedule) -> float:
        if self.cost == "weight-bytes":
            return self.price(schedule)
        chosen = dict(zip(self.layers, schedule, strict=True))
        return float(sum(self._bits_of(name, chosen.get(name, FLOAT32)) for name in self.workload))

    def by_layer(self, schedule: Schedule) -> dict[str, Candidate]:
        """A tied table takes the format of the matmul that shares it, and so stays tied."""
        chosen = dict(zip(self.layers, schedule, strict=True))
        chosen |= {layer: without_gptq(chosen[layer]) for layer in filter(self.looks_up, chosen)}
        return {table: chosen[layer] for table, layer in self.tied.items()} | chosen

    def looks_up(self, layer: str) -> bool:
        """Whether the layer's format is also that of a table's look-ups."""
        return "embeddings" in self.roles.get(layer, ()) or layer in self.tied.values()

    def uniform(self, candidate: Candidate) -> Schedule:
        return (candidate,) * len(self.layers)

    def alone(self, place: int, candidate: Candidate) -> Schedule:
        return tuple(candidate if i == place else FLOAT32 for i in range(len(self.layers)))

    def golden(self) -> Schedule:
        found = (Policy.golden().precision(name, depth=self.depths[name]) for name in self.layers)
        return tuple(precision.weights or FLOAT32 for precision in found)

    def rules(self, schedule: Schedule) -> list[tuple[str, Candidate]]:
        """Few globs, of which later ones override earlier: all layers, kinds, then exceptions."""
        wanted = chosen = self.by_layer(schedule)
        if not roles_in(self.role) <= {*OPERANDS, "embeddings"}:  # which other layers ignore
            wanted = {**dict.fromkeys(self.depths, FLOAT32), **wanted}
        now: dict[str, Candidate] = dict.fromkeys(wanted, FLOAT32)
        rules = []

        def add(pattern: str, candidate: Candidate, *, always: bool = False) -> None:
            """Unless `always`, only if it sets more layers right than wrong."""
            covered = list(filter(Rule(pattern, Precision()).matches, wanted))
            if always or sum((wanted[x] == candidate) - (wanted[x] == now[x]) for x in covered) > 0:
                rules.append((pattern, candidate))
                now.update(dict.fromkeys(covered, candidate))

        if is_whole := len(wanted) == len(chosen):
            add("*", _commonest(wanted.values()))
        for kind in dict.fromkeys(any_block(name) for name in wanted if any_block(name) != name):
            members = [name for name in wanted if any_block(name) == kind]
            add(kind, _commonest(wanted[name] for name in members))
            for candidate in dict.fromkeys(wanted[name] for name in members):
                wrong = [name for name in members if wanted[name] == candidate != now[name]]
                if merged := _one_glob(wrong):
                    add(merged, candidate)
        for name in sorted(wanted, key=lambda name: (name.count("."), bool(name))):
            if now[name] != wanted[name]:  # ancestors come first, since a glob covers descendants
                add(glob.escape(name) or "*", wanted[name], always=True)
        return rules or [("*" if is_whole else glob.escape(self.layers[0]), FLOAT32)]

    def _role_in(self, pattern: str) -> str:
        """Of SIZED, a rule sets only what its layers have, since the other would round nothing."""
        covered = filter(Rule(pattern, Precision()).matches, self.roles)
        found = {role for layer in covered for role in self.roles[layer]}
        return found.pop() if len(found) == 1 else self.role

    def precision(self, pattern: str, candidate: Candidate) -> Precision:
        """It sets every role that any candidate does, so that a later rule replaces it whole."""
        with_operands = (each for each in self.formats if isinstance(each, Precision))
        unset: dict[str, Any] = {role: FLOAT32 for each in with_operands for role in each.roles}
        return Precision(**unset | precision_of(self._role_in(pattern), candidate).settings)

    def rule_as_data(self, pattern: str, candidate: Candidate) -> dict[str, Any]:
        scope = {} if pattern == "*" else {"layers": pattern}
        if self.role == SIZED or any(isinstance(each, Precision) for each in self.formats):
            return scope | roles_as_data(self.precision(pattern, candidate))
        return scope | {self.role: as_data(candidate)}

    def policy(self, schedule: Schedule) -> Policy:
        return Policy(*(Rule(p, self.precision(p, q)) for p, q in self.rules(schedule)))


def _commonest(candidates: Iterable[Candidate]) -> Candidate:
    return collections.Counter(candidates).most_common(1)[0][0]


def _one_glob(names: Sequence[str]) -> str | None:
    """Such as `blocks.[024].mlp.up`, for names that differ in one digit."""
    if len(names) < 2 or len(set(map(len, names))) > 1:
        return None
    places = [i for i, letters in enumerate(zip(*names, strict=True)) if len(set(letters)) > 1]
    if len(places) > 1:
        return None
    (i,) = places
    digits = "".join(sorted(name[i] for name in names))
    return f"{glob.escape(names[0][:i])}[{digits}]{glob.escape(names[0][i + 1 :])}"
