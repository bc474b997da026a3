"""Progress, on standard error: bars on a terminal, and a line for each run anywhere."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import jax
from rich import progress as columns
from rich.console import Console

from gfjax.errors import warn_of
from gfjax.policy import Plan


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
            columns.MofNCompleteColumn(),
            columns.TimeRemainingColumn(),
            columns.TextColumn("{task.fields[note]}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            disable=not self._console.is_terminal,
        )

    def say(self, text: str) -> None:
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
    def bar(self, label: str, total: int) -> Iterator[Callable[[int | None, str], None]]:
        """Yields a function that takes the count done so far, if it has changed, and a note."""
        self._bars.start()
        task = self._bars.add_task(label, total=total, note="")
        try:
            yield lambda done, note: self._bars.update(task, completed=done, note=note)
        finally:
            self._bars.remove_task(task)
            if not self._bars.tasks:
                self._bars.stop()
