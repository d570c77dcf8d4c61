"""A progress bar that is redrawn in place: on a terminal, or in a notebook."""

import html
import sys
from typing import Protocol

from rlpipe.utils.terminal import printable, stderr_is_open, surviving_stderr


class Bar(Protocol):
    def show(self, done: int, text: str) -> None: ...

    def close(self) -> None: ...


def open_bar(total: int | None) -> Bar | None:
    """Open a progress bar, or return None if stderr is a file or a pipe."""
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        return _NotebookBar(total)
    return _TerminalBar(total) if stderr_is_open() and sys.stderr.isatty() else None


class _TerminalBar:
    def __init__(self, total: int | None) -> None:
        from rich import console, progress

        columns = progress.BarColumn(20), progress.TextColumn("{task.description}", markup=False)
        shares_terminal = bool(sys.stdout and sys.stdout.isatty())
        self._bar = progress.Progress(
            *columns, console=console.Console(stderr=True), auto_refresh=False, redirect_stdout=shares_terminal
        )
        self._row = self._bar.add_task("starting", total=total)
        self._bar.start()

    def show(self, done: int, text: str) -> None:
        with surviving_stderr():
            self._bar.update(self._row, completed=done, description=printable(text), refresh=True)

    def close(self) -> None:
        with surviving_stderr():
            self._bar.stop()


class _NotebookBar:
    def __init__(self, total: int | None) -> None:
        self._total = total
        self._output = sys.modules["IPython.display"].display({"text/plain": "starting"}, raw=True, display_id=True)

    def show(self, done: int, text: str) -> None:
        bar = f'<progress value="{done}" max="{self._total}"></progress> ' if self._total else ""
        markup = f'{bar}<span style="white-space: pre-wrap">{html.escape(text)}</span>'
        self._output.update({"text/plain": text, "text/html": markup}, raw=True)

    def close(self) -> None:
        """Its last state stays in the cell."""
