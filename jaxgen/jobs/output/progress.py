"""A job's progress bar, on standard error."""

import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from jaxgen.jobs.output.summary import Summary

_LOG_INTERVAL_SECONDS = 60  # Applies when standard error is not a terminal.


class ProgressBar:
    """Counts the rows that this host finishes in this run."""

    def __init__(self, total_rows: int, *, is_visible: bool) -> None:
        self.summary, self._token_count = Summary(""), 0
        self._start_time = self._last_log_time = time.monotonic()
        self._bar = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("rows {task.description}"),
            TimeRemainingColumn(),
            console=Console(stderr=True, quiet=not is_visible),
            refresh_per_second=2,
            speed_estimate_period=600,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("", total=total_rows)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.add_tokens(0)
        self._bar.stop()

    def add_tokens(self, count: int) -> None:
        self._token_count += count
        now = time.monotonic()
        rate = self._token_count / max(now - self._start_time, 1e-9)
        statistics = f" {rate:,.0f} tokens/s  {self.summary.get_share('length'):.0%} end as length "
        self._bar.update(self._task, completed=self.summary.rows, description=statistics)
        if not self._bar.console.is_terminal and now - self._last_log_time > _LOG_INTERVAL_SECONDS:
            self._last_log_time = now
            self._bar.console.print(self._bar.get_renderable())
