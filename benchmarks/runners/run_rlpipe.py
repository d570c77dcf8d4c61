"""Time rlpipe's standard pipeline."""

from stopwatch import Stopwatch

from rlpipe.config import compile_config
from rlpipe.framework import task
from rlpipe.recipes import pipeline
from rlpipe.utils import set_pkg_seed

if __name__ == "__main__":
    watch = Stopwatch()
    cfg = compile_config(watch.config)

    def stop_when_timed(ctx):
        task.finish = watch.lap(ctx.env_step or ctx.train_iter)
        if task.finish:
            watch.report()

    with task.start():
        set_pkg_seed(cfg.seed)
        task.use(task.serial(*pipeline(cfg), stop_when_timed))
        task.run()
