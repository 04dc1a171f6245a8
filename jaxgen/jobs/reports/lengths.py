"""Formats a distribution of token counts."""

import bisect
import itertools
import math
from collections import Counter

_QUANTILES = {"min": 0, "median": 0.5, "p90": 0.9, "p99": 0.99, "max": 1}


def format_lengths(lengths: Counter[int]) -> str:
    """Returns the mean and the nearest-rank quantiles.

    >>> format_lengths(Counter(range(1, 101)))
    'mean 50.5, min 1, median 50, p90 90, p99 99, max 100'
    """
    values = sorted(lengths)
    ranks = list(itertools.accumulate(map(lengths.__getitem__, values)))
    quantiles = (
        f"{name} {values[bisect.bisect_left(ranks, math.ceil(quantile * ranks[-1]))]:,}"
        for name, quantile in _QUANTILES.items()
    )
    mean = sum(value * count for value, count in lengths.items()) / ranks[-1]
    return ", ".join([f"mean {mean:,.1f}", *quantiles])
