"""How values show themselves: briefly with `repr`, and as tables in a notebook."""

import contextvars
import dataclasses
import html
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

MOST_ROWS, MOST_COLUMNS, MOST_SENTENCES, MOST_ARGUMENTS = 30, 16, 12, 16
LONGEST_CELL, LONGEST_SENTENCE = 240, 1200
_LINE = 100
_IN_FULL = contextvars.ContextVar("in_full", default=False)
T = TypeVar("T")


class Rows(NamedTuple):
    columns: Sequence[str]  # empty for a table with no heading
    rows: Sequence[Sequence[str]]
    left: Collection[int]  # the columns that hold text


View = Sequence[Rows | str]  # tables and sentences. An empty sentence is a blank line.
Arguments = tuple[Sequence[object], Mapping[str, object]]


def full_repr(value: object) -> str:
    """`repr`, with every gfjax value inside it spelled out. This is the text that ids hash.

    A brief repr may be cut, and may change with a release. This one does neither.
    """
    token = _IN_FULL.set(True)
    try:
        return repr(value)
    finally:
        _IN_FULL.reset(token)


class Displayed:
    """It shows its `_view`, cut to fit a screen. A dataclass needs `repr=False` to inherit that."""

    def _view(self) -> View:
        raise NotImplementedError

    def _brief(self) -> str:
        return as_text(_cut(self._view()))

    def _full(self) -> str:
        return as_text(self._view())

    def __repr__(self) -> str:
        return self._full() if _IN_FULL.get() else self._brief()

    def _repr_html_(self) -> str | None:
        view = self._view()
        return f"<div>{''.join(map(_as_html, filter(None, _cut(view))))}</div>" if view else None


class Setting(Displayed):
    """A dataclass whose `repr` is the call that makes it, without the arguments' defaults."""

    def _arguments(self) -> Arguments:
        raise NotImplementedError

    def _shorthand(self) -> object:
        """The simplest argument that stands for it, such as its name."""
        return self

    def _brief(self) -> str:
        positional, named = self._arguments()
        parts = _some(positional, _argument, MOST_ARGUMENTS)
        parts += [f"{key}={_argument(value)}" for key, value in named.items()]
        name, line = type(self).__name__, ", ".join(parts)
        if len(positional) > 2 and len(line) > _LINE:
            return "\n".join([f"{name}(", *(f"    {part}," for part in parts), ")"])
        return f"{name}({line})"

    def _full(self) -> str:
        """A field with `repr=False` is left out while it is None, so that it changes no id."""
        fields = ((f, getattr(self, f.name)) for f in dataclasses.fields(self))  # type: ignore[arg-type]
        parts = (f"{f.name}={value!r}" for f, value in fields if f.repr or value is not None)
        return f"{type(self).__qualname__}({', '.join(parts)})"


def _argument(value: object) -> str:
    while isinstance(value, Setting) and (simpler := value._shorthand()) is not value:
        value = simpler
    if isinstance(value, list):
        return f"[{', '.join(_some(value, _argument, MOST_ARGUMENTS))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key!r}: {_argument(item)}' for key, item in value.items())}}}"
    # A NumPy number's `str` has the fewest digits that give it back.
    return _shortened(str(value) if hasattr(value, "dtype") else repr(value), LONGEST_SENTENCE)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def changed(values: Mapping[str, Any], **defaults: object) -> dict[str, Any]:
    """Of the values that have these names, those that are not at their defaults."""
    return {key: values[key] for key, default in defaults.items() if values[key] != default}


def _some(items: Sequence[T], show: Callable[[T], str], most: int) -> list[str]:
    """Each item's text. Of too many, the first and the last, with the others counted between."""
    if len(items) <= most:
        return list(map(show, items))
    first, last = _ends(items, most)
    return [*map(show, first), f"… {len(items) - most:,} more", *map(show, last)]


def properties(values: Mapping[str, object]) -> Rows:
    """A row for each value that is not None."""
    rows = [(key, str(value)) for key, value in values.items() if value is not None]
    return Rows((), rows, (0, 1))


def as_text(view: View) -> str:
    return "\n".join(part if isinstance(part, str) else _aligned(part) for part in view)


def _aligned(table: Rows) -> str:
    rows = [row for row in (table.columns, *table.rows) if row]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    def padded(i: int, cell: str) -> str:
        return cell.ljust(widths[i]) if i in table.left else cell.rjust(widths[i])

    return "\n".join("  ".join(map(padded, range(len(row)), row)).rstrip() for row in rows)


def _as_html(part: Rows | str) -> str:
    # The two classes keep MathJax from reading what lies between dollar signs as a formula.
    plain = 'class="tex2jax_ignore mathjax_ignore"'
    if isinstance(part, str):
        return f"<p {plain}>{html.escape(part)}</p>"

    def line(tag: str, cells: Iterable[str]) -> str:
        sides = ((cell, "left" if i in part.left else "right") for i, cell in enumerate(cells))
        each = (f'<{tag} style="text-align:{s}">{html.escape(cell)}</{tag}>' for cell, s in sides)
        return f"<tr>{''.join(each)}</tr>"

    head = f"<thead>{line('th', part.columns)}</thead>" if part.columns else ""
    body = "".join(line("td", row) for row in part.rows)
    return f"<table {plain}>{head}<tbody>{body}</tbody></table>"


def _cut(view: View) -> View:
    """Whatever is left out is counted in its place."""
    parts: list[Rows | str] = []
    for part in view[:MOST_SENTENCES]:
        parts += [_shortened(part, LONGEST_SENTENCE)] if isinstance(part, str) else _cut_table(part)
    if len(view) > MOST_SENTENCES:
        parts.append(f"… and {len(view) - MOST_SENTENCES:,} more remarks")
    return parts


def _cut_table(table: Rows) -> View:
    def cells(row: Sequence[str]) -> list[str]:
        return _some(row, lambda cell: _shortened(cell, LONGEST_CELL), MOST_COLUMNS)

    if len(table.rows) <= MOST_ROWS:
        return [Rows(cells(table.columns), list(map(cells, table.rows)), table.left)]
    first, last = (list(map(cells, end)) for end in _ends(table.rows, MOST_ROWS))
    rows = Rows(cells(table.columns), [*first, ["…"] * len(first[0]), *last], table.left)
    return [rows, f"({MOST_ROWS} of {len(table.rows):,} rows are shown)"]


def _ends(items: Sequence[T], count: int) -> tuple[Sequence[T], Sequence[T]]:
    return items[: count - count // 3], items[-(count // 3) :]


def _shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}… ({len(text) - most:,} more characters)"
