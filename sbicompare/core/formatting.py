"""Numbers as text."""

import math


def format_with_precision(value: float, uncertainty: float) -> str:
    """`value`, rounded at the second significant digit of `uncertainty`, with at least three significant digits.

    >>> format_with_precision(1971.533, 1.6)
    '1971.5'
    """
    if not (math.isfinite(value) and value and 0 < uncertainty < math.inf):
        return f"{value:.10g}"
    exponent = math.floor(math.log10(abs(value)))
    digits = min(17, max(3, exponent - math.floor(math.log10(uncertainty)) + 2))
    if -5 < exponent < 9:
        return f"{value:.{max(0, digits - 1 - exponent)}f}"
    return f"{value:.{digits - 1}e}"


def format_duration(seconds: float) -> str:
    """In seconds, minutes or hours, whichever reads best."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 3600:,.1f} hours" if seconds > 5400 else f"{seconds / 60:.0f} min"
