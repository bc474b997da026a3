"""YAML 1.2 for configs, policies and overrides. Keys are always the text that was typed."""

import json
import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from gfjax.errors import GfjaxError, located
from gfjax.files import text_pieces

_TAG = "tag:yaml.org,2002:"
MAX_CHARACTERS = 2_000_000
MAX_WITH_ARRAYS = 64_000_000  # a codebook's long lists and the factors of `smooth` count only here
MAX_DEPTH = 50
MAX_VALUES = 100_000  # counted with aliases expanded
_FACTORS = re.compile(r'factors: "?[A-Za-z0-9+/]+')
_LONG_LIST = re.compile(r'((?:codebook|boundaries)"?: +)(\[[-+.,0-9eE\s]{2000,}\])')


def read_yaml(path: Path) -> Any:
    text = ""
    for piece in text_pieces(path):
        if len(text := text + piece) > MAX_WITH_ARRAYS:
            raise GfjaxError(
                f"{path} is larger than 64 MB, which no config or policy needs; is it the corpus?"
            )
    if len(_FACTORS.sub("", _without_long_lists(text)[0])) > MAX_CHARACTERS:
        raise GfjaxError(f"{path} is larger than 2 MB, which no config needs; is it the corpus?")
    with located(path):
        return parse_yaml(text)


def _without_long_lists(text: str) -> tuple[str, dict[str, list[float]]]:
    """The text with a tag for each of a codebook's lists, which JSON's parser reads far faster."""
    lists: dict[str, list[float]] = {}

    def set_aside(match: re.Match[str]) -> str:
        tag = f"!list{len(lists)}"
        try:
            lists[tag] = json.loads(match[2])
        except ValueError:  # YAML has more ways to write a number
            return match[0]
        line_breaks = "\n" * match[2].count("\n")  # so that errors name the right line
        return f"{match[1]}{tag} [{line_breaks}]"

    return _LONG_LIST.sub(set_aside, text), lists


def parse_yaml(text: str) -> Any:
    """Plain dicts, lists, strings, numbers, booleans and None."""
    yaml = YAML(typ="safe", pure=True)
    text, lists = _without_long_lists(text)
    try:
        root = yaml.compose(text)
        return None if root is None else _Builder(yaml, lists).build(root, 0)
    except MarkedYAMLError as error:
        raise GfjaxError(_explain(error, text)) from None
    except YAMLError as error:
        raise GfjaxError(f"not valid YAML: {str(error).splitlines()[0]}") from None
    except AssertionError:  # which is how ruamel refuses a version that it does not know
        raise GfjaxError("its %YAML line names neither 1.1 nor 1.2; remove that line") from None
    except RecursionError:
        raise GfjaxError(f"it is nested more than {MAX_DEPTH} deep; flatten it") from None


def parse_inline(text: str) -> Any:
    """A name stays that text. A mapping or a list is YAML."""
    return parse_yaml(text) if text.lstrip().startswith(("{", "[")) or ": " in text else text


def inline(data: object) -> str:
    """Plain data as one line that `parse_yaml` reads back."""
    if isinstance(data, dict):
        return f"{{{', '.join(f'{inline(key)}: {inline(item)}' for key, item in data.items())}}}"
    if isinstance(data, str) and re.fullmatch(r"[A-Za-z][\w.]*", data) and parse_yaml(data) == data:
        return data
    return json.dumps(data, ensure_ascii=not str(data).isprintable())


def _explain(error: MarkedYAMLError, text: str) -> str:
    mark = error.problem_mark or error.context_mark
    line = "".join(text.split("\n")[mark.line : mark.line + 1])
    problem = " ".join(filter(None, [error.context, error.problem]))
    if "\t" in line:
        problem = "YAML does not allow a tab here; use spaces"
    elif "\xa0" in text:
        number = text.count("\n", 0, text.index("\xa0")) + 1
        problem += f"; line {number} has a no-break space, where YAML needs a plain one"
    elif "alias" in problem:
        problem += '; put quotes around a glob that begins with *, as in "*.mlp"'
    return f"line {mark.line + 1}: not valid YAML: {problem}"


class _Builder:
    def __init__(self, yaml: YAML, lists: dict[str, list[float]]) -> None:
        self.lists = lists
        self.constructor = yaml.constructor
        self.values = 0

    def build(self, node: Node, depth: int) -> object:
        self.values += 1
        if depth > MAX_DEPTH:
            raise _at(node, f"it is nested more than {MAX_DEPTH} deep, or an alias holds itself")
        if self.values > MAX_VALUES:
            raise GfjaxError(f"it holds more than {MAX_VALUES:,} values, aliases included")
        kind = str(node.tag).removeprefix(_TAG)
        if kind in self.lists:
            return self.lists[kind]
        if isinstance(node, MappingNode) and kind == "map":
            return self._mapping(node, depth)
        if isinstance(node, SequenceNode) and kind == "seq":
            return [self.build(item, depth + 1) for item in node.value]
        if isinstance(node, ScalarNode) and kind in ("str", "timestamp", "value", "merge"):
            return node.value
        if isinstance(node, ScalarNode) and kind in ("int", "float", "bool", "null"):
            try:
                return self.constructor.construct_object(node)
            except (ValueError, KeyError, IndexError):
                raise _at(node, f"{node.value[:40]!r} is not a valid {kind}") from None
        raise _at(node, f"the tag {kind!r} is not supported; remove it")

    def _mapping(self, node: MappingNode, depth: int) -> dict[str, object]:
        merged: dict[str, object] = {}
        own: dict[str, object] = {}
        for key, value_node in node.value:
            if not isinstance(key, ScalarNode):
                raise _at(key, "a key must be plain text")
            value = self.build(value_node, depth + 1)
            if str(key.tag) == f"{_TAG}merge":
                for other in value if isinstance(value, list) else [value]:
                    if not isinstance(other, dict):
                        raise _at(key, "<< must be followed by a mapping")
                    merged = other | merged
            elif key.value in own:
                raise _at(key, f"the key {key.value!r} appears twice; remove or rename one")
            else:
                own[key.value] = value
        return merged | own


def _at(node: Node, message: str) -> GfjaxError:
    return GfjaxError(f"line {node.start_mark.line + 1}: {message}")
