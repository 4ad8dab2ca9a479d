"""Progress bars, with a rate and the time left."""

import sys

import jax
from tqdm.auto import tqdm


def bar(title: str, total: int, unit: str, done: int = 0) -> tqdm:
    return tqdm(
        desc=title,
        total=total,
        initial=done,
        unit=f" {unit}",
        bar_format="{desc} {percentage:3.0f}%|{bar}| {rate_noinv_fmt}, {remaining} left{postfix}",
        mininterval=0.2 if sys.stderr.isatty() else 20,  # a log file keeps every redraw
        maxinterval=60,
        dynamic_ncols=True,
        disable=jax.process_index() != 0,
    )
