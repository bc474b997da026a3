"""Dotted paths: those of a pytree's leaves, and the block that a layer's path puts it in."""

import re
from collections.abc import Callable, Iterable, Sequence

import jax

_NUMBER = re.compile(r"(?:^|(?<=[._]))(\d+)(?=\.|$)")


def dotted(keys: Sequence[object]) -> str:
    return ".".join(map(str, keys))


def key_names(keys: Sequence[object]) -> list[str]:
    """A key path as strings, without the `value` that a Flax variable adds at the end."""
    if keys and keys[-1] == jax.tree_util.GetAttrKey("value"):
        keys = keys[:-1]
    return [jax.tree_util.keystr((key,), simple=True) for key in keys]


def leaf_paths(tree: object, is_leaf: Callable[[object], bool] | None = None) -> list[str]:
    """Each leaf's dotted path, without a leading `params`."""
    names = (key_names(keys) for keys, _ in jax.tree.leaves_with_path(tree, is_leaf))
    return [dotted(p[1:] if len(p) > 1 and p[0] == "params" else p) for p in names]


def parent(path: str) -> str:
    return path.rpartition(".")[0]


def lineage(path: str) -> list[str]:
    """A dotted path's ancestors, and the path itself."""
    parts = path.split(".")
    return [".".join(parts[: n + 1]) for n in range(len(parts))]


def any_block(name: str) -> str:
    return _NUMBER.sub("*", name)


def name_group(paths: Sequence[str], everything: Sequence[str], whole: str = "all") -> str:
    """Short patterns that cover these layers and no other, or `whole` if there is no other."""
    others = {name for path in set(everything) - set(paths) for name in lineage(path)}
    if not others:
        return whole
    others |= set(map(any_block, others))
    names = dict.fromkeys(
        next((n for a in lineage(path) for n in (any_block(a), a) if n not in others), path)
        for path in paths
    )
    return ", ".join(_braced(_braced(names, r"(?<=\.)[^.]+$"), _NUMBER.pattern))


def _braced(names: Iterable[str], part: str) -> list[str]:
    """Writes names that differ only in this part as one, such as `mlp.{up,down}`."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name in names:
        start, end = match.span() if (match := re.search(part, name)) else (0, 0)
        groups.setdefault((name[:start], name[end:]), []).append(name[start:end])
    return [
        before + (parts[0] if len(parts) == 1 else f"{{{','.join(parts)}}}") + after
        for (before, after), parts in groups.items()
    ]


def _numbers(path: str) -> list[tuple[str, int, bool]]:
    """(stack, index, whether the path goes on) for each `.3` or `_3` that ends a word."""
    found = _NUMBER.finditer(path)
    return [(path[: match.start()], int(match[1]), match.end() < len(path)) for match in found]


def block_keys(paths: Sequence[str]) -> list[tuple[str, int] | None]:
    """The stack and index of each layer's block, or None for a layer in no block.

    A block is a path up to a number, as in `blocks.3` or `Block_3`. Flax numbers single modules
    too, so a stack needs two members, and stacks of whole modules beat stacks of layers.
    """
    numbers = [_numbers(path) for path in paths]
    members: dict[str, set[int]] = {}
    for stack, index, _ in (each for row in numbers for each in row):
        members.setdefault(stack, set()).add(index)
    stacks = {s for s, indices in members.items() if len(indices) > 1 or not s.endswith("_")}
    firsts = [next((each for each in row if each[0] in stacks), None) for row in numbers]
    nested = {first[0] for first in firsts if first and first[2]}
    kept = {stack for stack in stacks if stack in nested or not (nested and stack.endswith("_"))}
    return [first[:2] if first and first[0] in kept else None for first in firsts]


def block_indices(paths: Sequence[str]) -> list[int]:
    """The block of each layer, counted from 0, for layers in the order that they run.

    What precedes the blocks counts as the first, and any other layer as the block before it.
    With no blocks, each layer is one.
    """
    keys = block_keys(paths)
    found = list(dict.fromkeys(filter(None, keys)))
    if not found:
        return list(range(len(paths)))
    # Stacks take turns as they appear, and each gives its members in numeric order.
    members = {stack: iter(sorted(key for key in found if key[0] == stack)) for stack, _ in found}
    order = {next(members[stack]): i for i, (stack, _) in enumerate(found)}
    blocks = [0]
    for key in keys:
        blocks.append(order[key] if key else blocks[-1])
    return blocks[1:]
