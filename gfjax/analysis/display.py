"""Results that are dicts to a program, and tables to a reader."""

import collections
import importlib
import importlib.util
import pprint
from collections.abc import Iterator
from typing import Any

import jax

from gfjax.display import Displayed, Rows, View


class DisplayedDict(Displayed, dict[str, Any]):
    """Where `_view` is empty it prints as a dict. Its copies and pickles are plain dicts."""

    def _plain(self) -> dict[str, Any]:
        return dict(self)

    def _order(self) -> list[str]:
        """Of its children in a pytree."""
        return sorted(self)

    def _brief(self) -> str:
        return super()._brief() if self._view() else self._full()

    def _full(self) -> str:
        return repr(self._plain())

    def __repr__(self) -> str:  # its own function, which is what `pprint` looks a type up by
        return super().__repr__()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self._plain()), (), None, None, iter(self.items())

    def __init_subclass__(cls) -> None:
        """JAX and both YAML libraries know a dict only by its exact type."""

        def flatten(own: DisplayedDict) -> tuple[list[tuple[Any, Any]], tuple[str, ...]]:
            keys = tuple(own._order())
            return [(jax.tree_util.DictKey(key), own[key]) for key in keys], keys

        jax.tree_util.register_pytree_with_keys(
            cls, flatten, lambda keys, values: cls(zip(keys, values, strict=True))
        )
        for representer in _yaml_representers():
            representer.add_representer(cls, lambda yaml, own: yaml.represent_data(own._plain()))


def _yaml_representers() -> Iterator[Any]:
    """The classes that keep a table of types. Others inherit one of these tables."""
    installed = filter(importlib.util.find_spec, ("yaml", "ruamel.yaml"))
    waiting = [importlib.import_module(f"{name}.representer").SafeRepresenter for name in installed]
    while waiting:
        representer = waiting.pop()
        waiting += representer.__subclasses__()
        if "yaml_representers" in vars(representer):
            yield representer


def _pretty_print(printer: Any, own: DisplayedDict, *place: Any) -> None:
    *place_in_text, level = place
    printer._format(own._plain(), *place_in_text, level - 1)


# `pprint` has no public way to add a type. Without this entry it would print the table.
getattr(pprint.PrettyPrinter, "_dispatch", {})[DisplayedDict.__repr__] = _pretty_print


class ByLayer(DisplayedDict, collections.OrderedDict[str, Any]):
    """Numbers for each layer, in running order, which `jit` keeps."""

    def _rows(self) -> Rows:
        raise NotImplementedError

    def _plain(self) -> dict[str, Any]:
        return collections.OrderedDict(self)

    def _order(self) -> list[str]:
        return list(self)

    def _view(self) -> View:
        try:
            return [self._rows()] if self else []
        except (AttributeError, LookupError, TypeError, ValueError):  # traced, mapped or changed
            return []
