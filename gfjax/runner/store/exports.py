"""An export's folder: how it comes to be whole, and which roundings its weights have had."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from gfjax.errors import GfjaxError, located
from gfjax.models.pretrained import Checkpoint
from gfjax.policy import Policy
from gfjax.policy.policy import Syntax
from gfjax.policy.precision import SETTINGS
from gfjax.runner.store.folder import locked

FACTS, POLICY = "gfjax.json", "policy.yaml"
CARRIED = ("weights", "embeddings", "params")  # the roles that a folder of weights can hold
_SCRATCH = ".unfinished-export"


def check_free(target: Path) -> None:
    """What a killed export has left does not count."""
    is_empty = target.is_dir() and all(path.name == _SCRATCH for path in target.iterdir())
    if os.path.lexists(target) and not is_empty:
        raise GfjaxError(f"{target} exists, and an export overwrites nothing; choose another --out")


@contextlib.contextmanager
def filling(target: Path) -> Iterator[Path]:
    """Yields a scratch folder, whose files the target gets if the block ends well.

    A folder that exists stays the same folder, with its mode and owner, and the scratch lies in it.
    """
    target = target.resolve()
    scratch = target / _SCRATCH if target.exists() else target.parent / f".{target.name}{_SCRATCH}"
    with locked(scratch, None) as is_ours:
        if not is_ours:
            raise GfjaxError(
                f"another export is writing to {target}; choose another --out, or if it was "
                f"killed, delete {scratch}"
            )
        try:
            files = scratch / "files"
            shutil.rmtree(files, ignore_errors=True)
            files.mkdir()
            yield files
            check_free(target)
            if target.exists():
                _move_files(files, target)
            else:
                files.rename(target)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _move_files(source: Path, target: Path) -> None:
    """Nothing loads a folder without config.json, so that comes last."""
    with contextlib.ExitStack() as undo:
        for file in sorted(source.iterdir(), key=lambda file: file.name == "config.json"):
            undo.callback(file.rename(target / file.name).unlink)
        undo.pop_all()


def still_to_apply(policy: Policy, applied_already: Policy) -> Policy:
    """The policy, less its first rules for the weights if an export has applied those.

    To round again would move the weights: few roundings with a scale are idempotent.
    """
    done, carried = applied_already.about(CARRIED).rules, policy.about(CARRIED).rules
    if not done or carried[: len(done)] != done:
        return policy
    # An aligned adder takes a weight's elements and scales apart, which only rounding gives it.
    is_aligned = any(rule.precision.aligned for rule in policy.rules)
    applied = set(CARRIED) - {"weights"} if is_aligned else set(CARRIED)
    later = Policy(*carried[len(done) :]).about(applied)
    return policy.with_rules([*policy.about(set(SETTINGS) - applied).rules, *later.rules])


def exported_with(checkpoint: Checkpoint) -> Policy:
    """Empty if it is no export. policy.yaml invites changes, so it serves only for early ones."""
    with located(checkpoint.name):
        if not checkpoint.files.those_of([FACTS]):
            return Policy()
        if rules := checkpoint.files.json(FACTS).get("policy"):
            with located(FACTS):
                return Syntax().policy(rules)
        file = checkpoint.files.those_of([POLICY]).get(POLICY)
        return Syntax(train={}).load(file) if file else Policy()
