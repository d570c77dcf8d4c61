"""What the scheduler costs for each middleware call, its work at the end of each iteration included."""

import time

from rlpipe.framework import Task

ITERATIONS, MIDDLEWARE = 20_000, 6


def plain(ctx):
    pass


def generator(ctx):
    yield


def microseconds_per_call(middleware) -> float:
    with Task().start() as task:
        for _ in range(MIDDLEWARE):
            task.use(middleware)
        task.run(max_step=1)
        began = time.perf_counter()
        task.run(max_step=ITERATIONS)
        return (time.perf_counter() - began) / (ITERATIONS * MIDDLEWARE) * 1e6


if __name__ == "__main__":
    for middleware in (plain, generator):
        print(f"{middleware.__name__}: {microseconds_per_call(middleware):.2f} microseconds a call")
