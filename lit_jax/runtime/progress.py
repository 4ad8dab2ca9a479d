"""Progress bars, with a rate and the time left."""

import sys

import jax
from tqdm.auto import tqdm


class _Bar(tqdm):
    """Starts its clock after the first batch, whose time is mostly compiling."""

    n: float
    _warm = False

    def update(self, n: float | None = 1) -> bool | None:
        if self._warm or self.disable or not n or self.n + n >= self.total:
            return super().update(n)
        self._warm = True
        self.n += n
        self.initial = self.n
        self.last_print_n = self.n
        self.unpause()
        return None


def bar(title: str, total: int, unit: str, done: int = 0, hidden: bool = False) -> tqdm:
    """Makes a bar that only the first host shows. `done` counts what an earlier start finished."""
    return _Bar(
        desc=title,
        total=total,
        initial=done,
        unit=f" {unit}",
        bar_format="{desc} {percentage:3.0f}%|{bar}| {rate_noinv_fmt}, {remaining} left{postfix}",
        mininterval=0.2 if sys.stderr.isatty() else 20,  # a log file keeps every redraw
        maxinterval=60,
        dynamic_ncols=True,
        disable=hidden or jax.process_index() != 0,
    )
