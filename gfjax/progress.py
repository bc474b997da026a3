"""Progress, on standard error: bars on a terminal, and elsewhere a line now and then."""

import datetime
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TypeVar

import jax
from rich import progress as columns
from rich.console import Console

from gfjax.errors import warn_of
from gfjax.policy import Plan

T = TypeVar("T")
Advance = Callable[[int | None, str], None]  # takes the count so far, if it has changed, and a note
QUIET_SECONDS = 30.0  # the longest that a log is silent while there is a bar
_showing: ContextVar["Progress | None"] = ContextVar("showing", default=None)


class Progress:
    def __init__(self, shown: bool) -> None:
        self._is_first = jax.process_index() == 0  # of several processes, only that one speaks
        self._console = Console(
            stderr=True,
            quiet=not (shown and self._is_first),
            markup=False,
            emoji=False,
            highlight=False,
        )
        self._bars = columns.Progress(
            columns.TextColumn("{task.description}", markup=False),
            columns.BarColumn(),
            _Standing(),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            speed_estimate_period=3600,  # a single step may take minutes
            disable=not self._console.is_terminal,
        )
        self._last_said = time.monotonic()

    def say(self, text: str) -> None:
        self._last_said = time.monotonic()
        self._console.print(text, soft_wrap=True)

    def warn(self, name: str, plan: Plan) -> None:
        """Before any work starts."""
        if self._is_first:
            warn_of(f"{name}: {text}" for text in plan.shortfalls())
        for text in plan.caveats():
            self.say(f"warning: {name}: {text}")

    def log(self, text: str) -> None:
        """For where there are no bars."""
        if not self._console.is_terminal:
            self.say(text)

    @contextmanager
    def bar(self, label: str, total: int | None = None) -> Iterator[Advance]:
        """Without a total, it shows only what is being done and for how long."""
        with nullcontext() if self._bars.tasks else self._shown():
            task = self._bars.add_task(label, total=total, note="")
            try:
                yield lambda done, note: self._bars.update(task, completed=done, note=note)
            finally:
                self._bars.remove_task(task)

    @contextmanager
    def _shown(self) -> Iterator[None]:
        """While there is any bar."""
        ended, earlier, self._last_said = threading.Event(), _showing.get(), time.monotonic()
        threading.Thread(target=self._keep_logging, args=(ended,), daemon=True).start()
        _showing.set(self)
        self._bars.start()
        try:
            yield
        finally:
            self._bars.stop()
            _showing.set(earlier)
            ended.set()

    def _keep_logging(self, ended: threading.Event) -> None:
        while not ended.wait(QUIET_SECONDS / 10):
            tasks = self._bars.tasks
            if tasks and time.monotonic() - self._last_said >= QUIET_SECONDS:
                self.log("; ".join(f"{task.description}: {_standing(task)}" for task in tasks))


def current_progress() -> Progress | None:
    """That of the bar within which this is called. So a download deep inside can add its own."""
    return _showing.get()


def inner_bar(label: str, total: int | None = None) -> AbstractContextManager[Advance]:
    """It is shown only within another."""
    display = current_progress()
    return display.bar(label, total) if display else nullcontext(lambda done, note: None)


def counted_off(label: str, steps: Collection[T]) -> Iterator[T]:
    """The steps, under an `inner_bar`."""
    with inner_bar(label, len(steps)) as advance:
        for done, step in enumerate(steps):
            advance(done, "")
            yield step


class _Standing(columns.ProgressColumn):
    def render(self, task: columns.Task) -> columns.Text:
        return columns.Text(_standing(task))


def _standing(task: columns.Task) -> str:
    """Such as `3/16, 0:00:12 so far, about 0:00:52 left, gf16`."""
    parts = [] if task.total is None else [f"{task.completed:,.0f}/{task.total:,.0f}"]
    parts.append(f"{datetime.timedelta(seconds=round(task.elapsed or 0))} so far")
    if left := task.time_remaining:
        parts.append(f"about {datetime.timedelta(seconds=round(left))} left")
    return ", ".join(filter(None, [*parts, task.fields["note"]]))
