"""Draw one run's learning curve as an SVG. Usage: curve.py RUN FILE.svg"""

import sys

from matplotlib import pyplot

from rlpipe.run import Run

if __name__ == "__main__":
    rows = Run.open(sys.argv[1]).metrics
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "rlpipe"})
    figure, axes = pyplot.subplots(figsize=(7, 3), layout="constrained")
    styles = {
        "episode_return": {"label": "training games", "linewidth": 0.8},
        "eval_return": {"label": "greedy evaluation", "marker": "o", "linestyle": ""},
    }
    for name, style in styles.items():
        if points := [(row["env_step"] / 1e6, row[name]) for row in rows if name in row]:
            axes.plot(*zip(*points, strict=True), **style)
    axes.set(xlabel="env steps, in millions", ylabel="return")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(sys.argv[2], metadata={"Date": None})
