"""Format numbers whose scale is unknown, such as returns."""

import math


def readable(value: float) -> str:
    """Format a number with at least three significant digits: `-1,234.5`, `4.0`, `0.0123`, `1.23e-05`, `1.235e+08`."""
    size = abs(value)
    if not math.isfinite(size) or size >= 1e7:
        return f"{value:.4g}"
    if size >= 1e4:
        return f"{value:,.0f}"
    if size >= 10 or round(value, 1) == value:
        return f"{value:,.1f}"
    return f"{value:.3g}"
