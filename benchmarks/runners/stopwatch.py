"""The one way in which every library is timed. It needs only the standard library, so peers can import it."""

import json
import time


class Stopwatch:
    """Times whole collect-and-learn cycles, from the end of the warm-up until `seconds` have passed."""

    def __init__(self, warm_up_steps: int, seconds: float) -> None:
        self.warm_up_steps, self.seconds = warm_up_steps, seconds
        self.start: tuple[float, int] | None = None
        self.rate: float | None = None

    def lap(self, env_step: int) -> bool:
        """Call this between cycles. It returns whether the measurement is complete."""
        now = time.perf_counter()
        if self.start is None:
            if env_step >= self.warm_up_steps:
                self.start = now, env_step
        elif self.rate is None and now - self.start[0] >= self.seconds:
            self.rate = (env_step - self.start[1]) / (now - self.start[0])
        return self.rate is not None

    def report(self) -> None:
        print(json.dumps({"steps_per_second": self.rate}))
