"""Messages and progress bars. They go to stderr, so that stdout holds only results."""

import os

import rich.console
import rich.progress


class _Console(rich.console.Console):
    def on_broken_pipe(self) -> None:
        """Silence the console instead of exiting: Ctrl-C also kills a `tee`, and the run must still save."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


console = _Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def log_message(message: str) -> None:
    console.print(message)


def create_progress_bar() -> rich.progress.Progress:
    """Return a progress bar that shows its task's description. It is rendered only on a terminal."""
    return rich.progress.Progress(
        rich.progress.BarColumn(bar_width=20),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TextColumn("{task.description}", markup=False),
        console=console,
        disable=console.quiet or not console.is_terminal,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    )
