"""`Rule` and `Policy`: which layers have which precision, and when; and policy files."""

import fnmatch
import glob
import numbers
import os
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gfjax.display import Arguments, Rows, Setting, View, changed
from gfjax.errors import GfjaxError, located
from gfjax.files import as_path, bundled, write_file
from gfjax.formats.golden import GOLDEN_SCHEDULE
from gfjax.policy.export import policy_as_data, policy_file
from gfjax.policy.paths import lineage
from gfjax.policy.precision import Precision, PrecisionLike, as_precision, bare_format
from gfjax.policy.syntax import (
    FILE_KEYS,
    MAX_RULES,
    POLICY_SCHEMA,
    QUANTIZER_KEYS,
    ROLE_KEYS,
    SCOPE_KEYS,
    PrecisionSyntax,
    check_keys,
    names_file,
    pick,
    policy_names,
    read_each,
)
from gfjax.policy.yaml import MAX_DEPTH, read_yaml

Range = tuple[float, float]
WHOLE: Range = (0.0, 1.0)


def _range(name: str, given: Sequence[float] | None) -> Range:
    if given is None:
        return WHOLE
    is_pair = isinstance(given, Sequence) and len(given) == 2
    if is_pair and all(isinstance(v, numbers.Real) and not isinstance(v, bool) for v in given):
        start, end = given
        if 0 <= start < end <= 1:
            return float(start), float(end)
    raise GfjaxError(
        f"{name} must be two fractions with 0 <= start < end <= 1, such as [0.2, 0.8]; "
        f"got {given!r}"
    )


def span_text(start: float, end: float) -> str:
    return f"{start:g} to {end:g}"


def within(value: float, span: Range) -> bool:
    """Ranges are half-open, but one that ends at 1 includes 1."""
    return span[0] <= value < span[1] or value == span[1] == 1


@dataclass(frozen=True, init=False, repr=False)
class Rule(Setting):
    """A precision for some layers, at some depths, for some of the run.

    Args:
        layers: A glob. It matches a layer's dotted path or any ancestor of it, so `blocks.1`
            covers `blocks.1.mlp.up` and not `blocks.10`. `*` crosses dots.
        precision: A `Precision` or a bare format.
        depth: (start, end), where block i of n has depth i / n.
        time: (start, end), where time is step / steps.
        optional: Allows a rule whose glob and depth cover no layer.

    Both ranges are half-open, but one that ends at 1 includes 1.

    >>> rule = gf.Rule("blocks.1", "gf16", time=(0.0, 0.9))
    >>> rule.matches("blocks.1.mlp.up"), rule.matches("blocks.10.mlp.up")
    (True, False)
    """

    layers: str
    precision: Precision
    depth: Range
    time: Range
    optional: bool

    def __init__(
        self,
        layers: str,
        precision: PrecisionLike,
        *,
        depth: Sequence[float] | None = None,
        time: Sequence[float] | None = None,
        optional: bool = False,
    ) -> None:
        if not isinstance(layers, str) or not layers:
            raise GfjaxError(f"layers must be one glob, such as 'blocks.*.mlp'; got {layers!r}")
        if not isinstance(optional, bool):
            raise GfjaxError(f"optional must be true or false; got {optional!r}")
        vars(self).update(layers=layers, precision=as_precision(precision))
        depth, time = _range("depth", depth), _range("time", time)
        vars(self).update(depth=depth, time=time, optional=optional)

    def matches(self, path: str) -> bool:
        """Whether the glob covers a layer.

        Args:
            path: The layer's dotted path.

        >>> gf.Rule("*.mlp", "gf16").matches("blocks.0.mlp.up")
        True
        """
        if not glob.has_magic(self.layers):  # the passes give each layer such a rule
            return path == self.layers or path.startswith(f"{self.layers}.")
        return any(fnmatch.fnmatchcase(name, self.layers) for name in lineage(path))

    def _arguments(self) -> Arguments:
        scope = changed(vars(self), depth=WHOLE, time=WHOLE, optional=False)
        return [self.layers, bare_format(self.precision) or self.precision], scope

    def _view(self) -> View:
        return [_rules_table([self])]


def _rules_table(rules: Iterable[Rule]) -> Rows:
    rows = []
    for rule in rules:
        spans = span_text(*rule.depth), span_text(*rule.time)
        rows.append((rule.layers, *spans, str(rule.precision), "yes" if rule.optional else ""))
    return Rows(("layers", "depth", "time", "precision", "optional"), rows, range(5))


@dataclass(frozen=True, init=False, repr=False)
class Policy(Setting):
    """A default precision, and rules that override it. Later rules win, role by role.

    Args:
        default: Usually a `Precision` or a bare format, which covers every layer. It may also be
            a `Rule`; another policy, whose rules are taken over; or a string that names
            `golden`, a recipe or a YAML file.
        *rules: More of the same, usually `Rule`s.

    >>> policy = gf.Policy("gf16", gf.Rule("head", gf.Precision(weights="bf16"), time=(0.5, 1)))
    >>> print(policy.precision("head", time=0.2))
    gf16
    >>> print(policy.precision("head", time=0.7))
    weights=bf16, activations=gf16, gradients=gf16, outputs=gf16
    """

    rules: tuple[Rule, ...]
    blocks: int | None  # the number of blocks that `per_block` was given

    def __init__(self, default: "PolicyLike | None" = None, *rules: "PolicyLike") -> None:
        parts = [_as_part(part) for part in (default, *rules) if part is not None]
        counts = {part.blocks for part in parts if isinstance(part, Policy) and part.blocks}
        if len(counts) > 1:
            raise GfjaxError(f"per_block lists must be equally long; got {sorted(counts)} entries")
        joined = tuple(r for p in parts for r in (p.rules if isinstance(p, Policy) else [p]))
        vars(self).update(rules=joined, blocks=max(counts, default=None))

    @classmethod
    def golden(cls) -> "Policy":
        """FP16 below depth 0.2, GF16 below 0.8, then BF16.

        >>> print(gf.Policy.golden().precision("blocks.2", depth=0.4))
        gf16
        """
        rules = [Rule("*", name, depth=depth, optional=True) for *depth, name in GOLDEN_SCHEDULE]
        return cls(*rules)

    @classmethod
    def per_block(cls, precisions: Sequence[PrecisionLike]) -> "Policy":
        """One precision for each block. A model with another number of blocks is refused.

        Args:
            precisions: A `Precision` or a bare format for each block, in order.

        >>> print(gf.Policy.per_block(["fp16", "bf16"]).precision("blocks.1", depth=0.5))
        bf16
        """
        if isinstance(precisions, str) or not len(precisions):
            raise GfjaxError(f"per_block needs a list with one entry a block; got {precisions!r}")
        n = len(precisions)
        policy = cls(*(Rule("*", p, depth=(i / n, (i + 1) / n)) for i, p in enumerate(precisions)))
        vars(policy)["blocks"] = n
        return policy

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Policy":
        """Reads a YAML file that holds a policy, written as an arm of a config is.

        Args:
            path: The file. The names of other files in it are relative to its folder.

        >>> _ = (folder / "policy.yaml").write_text("[gf16, {layers: head, compute: bf16}]")
        >>> print(gf.Policy.load(folder / "policy.yaml").precision("head"))
        bf16
        """
        return Syntax().load(Path(path))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a YAML file that `load` and the commands read.

        Args:
            path: The file. One that exists is replaced.

        >>> gf.Policy("gf16", gf.Rule("head", "bf16")).save(folder / "policy.yaml")
        >>> print(gf.Policy.load(folder / "policy.yaml").precision("head"))
        bf16
        """
        write_file(as_path(path), policy_file(policy_as_data(self), ""))

    def about(self, roles: Collection[str]) -> "Policy":
        """The same policy with other roles left out, and without the rules that this empties."""
        rules = []
        for rule in self.rules:
            if kept := {k: v for k, v in rule.precision.settings.items() if k in roles}:
                rules.append(replace(rule, precision=Precision(**kept)))
        return self.with_rules(rules)

    def with_rules(self, rules: Iterable[Rule]) -> "Policy":
        """Other rules, for a model with as many blocks as this policy is for."""
        policy = Policy(*rules)
        vars(policy)["blocks"] = self.blocks if policy.rules else None
        return policy

    def precision(self, path: str, *, depth: float = 0.0, time: float = 0.0) -> Precision:
        """The precision of one layer at one time.

        Args:
            path: The layer's dotted path.
            depth: Its block's index, over the number of blocks.
            time: step / steps.

        >>> print(gf.Policy("gf16", gf.Rule("*", "bf16", time=(0.9, 1))).precision("head", time=1))
        bf16
        """
        roles: dict[str, Any] = {}
        for rule in self.rules:
            if within(depth, rule.depth) and within(time, rule.time) and rule.matches(path):
                roles |= rule.precision.settings
        return Precision(**roles)

    def _arguments(self) -> Arguments:
        return self.rules, changed(vars(self), blocks=None)

    def _view(self) -> View:
        blocks = f" It is for a model of {self.blocks} blocks." if self.blocks else ""
        return [_rules_table(self.rules), f"Later rules win, role by role.{blocks}"]


PolicyLike = Policy | Rule | PrecisionLike


def _as_part(part: PolicyLike) -> Policy | Rule:
    if isinstance(part, Policy | Rule):
        return part
    if isinstance(planned := getattr(part, "policy", None), Policy):  # a plan serves as its policy
        return planned
    if isinstance(part, str):
        return Syntax().named_policy(part)
    with located("policy"):
        return Rule("*", part)


def as_policy(policy: PolicyLike) -> Policy:
    return policy if isinstance(policy, Policy) else Policy(policy)


@dataclass(frozen=True)
class Syntax(PrecisionSyntax):
    """Reads policies too, given the folder that paths start from."""

    folder: Path = Path()
    open_files: tuple[Path, ...] = ()
    # Collects the `train` settings of the policy files that are read. Without it, they warn.
    train: dict[str, Any] | None = None

    def policy(self, data: Any) -> Policy:
        """A name, a file, a rule, `per_block`, or a list of those."""
        if isinstance(data, str):
            return self.named_policy(data)
        if data is None or (isinstance(data, list | tuple) and not data):
            raise GfjaxError("the policy is empty; name a format, such as fp32 or gf16")
        if isinstance(data, list | tuple):
            return self._joined(data)
        if not isinstance(data, Mapping):
            return Policy(data)
        if "per_block" in data:
            if len(data) > 1 or not isinstance(data["per_block"], list | tuple):
                raise GfjaxError(
                    "per_block stands alone and takes a list, as in {per_block: [fp16, gf16]}; "
                    "to add rules, make it the first item of a list"
                )
            entries = read_each(self.precision, data["per_block"], "per_block entry")
            return Policy.per_block(list(entries))
        check_keys(data, (*ROLE_KEYS, *SCOPE_KEYS, *QUANTIZER_KEYS, "per_block", "policy"))
        scope = pick(data, SCOPE_KEYS)
        precision = self.precision({k: v for k, v in data.items() if k not in scope})
        return Policy(Rule(scope.pop("layers", "*"), precision, **scope))

    def _joined(self, items: Iterable[object]) -> Policy:
        parts, rules = [], 0
        for part in read_each(self.policy, items, "rule"):
            parts.append(part)
            if (rules := rules + len(part.rules)) > MAX_RULES:
                raise GfjaxError(f"it has more than {MAX_RULES:,} rules; use globs for them")
        return Policy(*parts)

    def named_policy(self, name: str) -> Policy:
        key = name.strip().lower()
        if key == "golden" and key not in self.formats:
            return Policy.golden()
        if key in bundled("recipes") and key not in self.formats:
            return self.load(bundled("recipes")[key], name)
        if names_file(name):
            return self.load(self.folder / as_path(name))
        return Policy(Rule("*", self.quantizer(name, also=policy_names())))

    def load(self, path: Path, name: str | None = None) -> Policy:
        """A file: a bare policy, or `policy` with `schema`, `formats` and `train` beside it."""
        if path.resolve() in self.open_files:
            raise GfjaxError(f"{path} includes itself; remove that line")
        if len(self.open_files) >= MAX_DEPTH:
            raise GfjaxError(f"policy files include each other more than {MAX_DEPTH} deep")
        data = read_yaml(path)
        syntax = Syntax({}, path.parent, (*self.open_files, path.resolve()), self.train)
        with located(name or path):
            if not isinstance(data, dict) or not data.keys() & FILE_KEYS:
                return syntax.policy(data)
            if (schema := data.pop("schema", POLICY_SCHEMA)) != POLICY_SCHEMA:
                fix = "upgrade gfjax" if type(schema) is int else "write it as a plain number"
                raise GfjaxError(
                    f"it has schema {schema!r}, and this gfjax reads schema {POLICY_SCHEMA}; {fix}"
                )
            syntax = syntax.with_formats(data.pop("formats", None))
            train = data.pop("train", None) or {}
            if "policy" in data:
                check_keys(data, FILE_KEYS)
            policy = syntax.policy(data.get("policy", data))
            if not isinstance(train, dict):
                raise GfjaxError(f"train: expected keys, as in {{lr: 5e-4}}; got {train!r}")
        if self.train is not None:
            self.train.update(train)
        elif train:
            warnings.warn(
                f"{name or path} also sets {', '.join(train)} for training, which only the runner "
                "applies; in a loop of your own, see gf.optim.loss_scaling",
                stacklevel=2,
            )
        return policy
