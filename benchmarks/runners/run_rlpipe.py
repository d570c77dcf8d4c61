"""Time rlpipe's standard pipeline. Usage: run_rlpipe.py CONFIG_JSON WARM_UP_STEPS SECONDS"""

import json
import sys

from stopwatch import Stopwatch

from rlpipe.config import compile_config
from rlpipe.framework import task
from rlpipe.recipes import pipeline
from rlpipe.utils import set_pkg_seed

if __name__ == "__main__":
    cfg = compile_config(json.loads(sys.argv[1]))
    watch = Stopwatch(int(sys.argv[2]), float(sys.argv[3]))

    def stop_when_timed(ctx):
        task.finish = watch.lap(ctx.env_step)

    with task.start():
        set_pkg_seed(cfg.seed)
        task.use(task.serial(*pipeline(cfg), stop_when_timed))
        task.run()
    watch.report()
