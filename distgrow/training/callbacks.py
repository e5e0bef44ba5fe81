"""Users' own functions that get a run's metrics as it trains."""

from collections.abc import Callable

Callback = Callable[[dict[str, float], int], object]  # of metrics by name, and the step
