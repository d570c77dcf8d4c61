"""The one way in which every library is timed. It needs only the standard library, so peers can import it."""

import json
import resource
import sys
import time


class Stopwatch:
    """Times whole collect-and-learn cycles, from the end of the warm-up until the job's seconds have passed."""

    def __init__(self) -> None:
        self.job = json.loads(sys.argv[1])
        self.config = self.job["config"]
        self.start: tuple[float, int] | None = None
        self.rate: float | None = None

    def lap(self, env_step: int) -> bool:
        """Call this between cycles. It returns whether the measurement is complete."""
        now = time.time()
        if self.start is None:
            if env_step >= self.job["warm_up_steps"]:
                self.start = now, env_step
        elif self.rate is None and now - self.start[0] >= self.job["seconds"]:
            self.rate = (env_step - self.start[1]) / (now - self.start[0])
        return self.rate is not None

    def report(self) -> None:
        own, children = (resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        result = {
            "steps_per_second": self.rate,
            "start_up_seconds": self.start[0] - self.job["launched"],
            "compiler_seconds": children.ru_utime + children.ru_stime,
            "peak_megabytes": own.ru_maxrss / 1000,
        }
        print(json.dumps(result))
