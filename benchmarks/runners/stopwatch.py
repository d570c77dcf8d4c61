"""The one way in which every library is timed. It needs only the standard library, so peers can import it."""

import json
import resource
import sys
import time


class Stopwatch:
    """Times whole collect-and-learn cycles for the job's seconds, after its warm-up steps and then seconds."""

    def __init__(self) -> None:
        self.job = json.loads(sys.argv[1])
        self.config = self.job["config"]
        self.learning_since: float | None = None
        self.start: tuple[float, int] | None = None
        self.rate: float | None = None

    def lap(self, env_step: int) -> bool:
        """Call this between cycles. It returns whether the measurement is complete."""
        now = time.time()
        if self.learning_since is None:
            if env_step >= self.job["warm_up_steps"]:
                self.learning_since = now
        elif self.start is None:
            if now - self.learning_since >= self.job["warm_up_seconds"]:
                self.start = now, env_step
        elif self.rate is None and now - self.start[0] >= self.job["seconds"]:
            self.rate = (env_step - self.start[1]) / (now - self.start[0])
        return self.rate is not None

    def report(self) -> None:
        result = {
            "steps_per_second": self.rate,
            "start_up_seconds": self.learning_since - self.job["launched"],
            "peak_megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000,
        }
        print(json.dumps(result))
