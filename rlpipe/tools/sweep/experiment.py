"""`rlpipe.sweep`: training over seeds and grids, and hyperparameter search."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlpipe.config.compile import compile_config
from rlpipe.config.dump import as_yaml
from rlpipe.config.loading import ConfigSource, load_config
from rlpipe.config.schema import budget_of
from rlpipe.framework.session.display import log_to_stderr
from rlpipe.policy.functions import FunctionPolicy, PolicyFunction
from rlpipe.run.folder import Run
from rlpipe.tools.report.groups import read_groups
from rlpipe.tools.report.scores import compare
from rlpipe.tools.report.tables import as_text
from rlpipe.tools.sweep.plan import MOST_RUNS, Job, check_point, check_seeds, claim, config_name, grid_jobs, job
from rlpipe.tools.sweep.pool import Pool
from rlpipe.tools.sweep.search import CHECKS, Search, Space, describe
from rlpipe.utils.clock import ENV_STEPS, UPDATES
from rlpipe.utils.command import launched_processes
from rlpipe.utils.dotted import lookup
from rlpipe.utils.errors import RunError, UsageError
from rlpipe.utils.files import write_atomically
from rlpipe.utils.global_rng import keeping_global_generators

__all__ = ["SweepResult"]

log = logging.getLogger(__name__)

_EVAL_INTERVAL = "policy.eval.evaluator.eval_every_steps"
_FRESH_SEEDS = 5


@dataclass
class SweepResult:
    """The result of `rlpipe.sweep`. Print it for a table of scores."""

    path: Path
    """The sweep's folder."""
    runs: list[Run]
    """The finished runs. After a search, those of the best trial and the unchanged config, on the new seeds."""
    failures: dict[str, str]
    """The error of each failed run, by its folder under `path`."""
    best: dict[str, Any] | None = None
    """The best trial's hyperparameters, which are also in `best.yaml`. None without a search."""
    _table: str = field(default="", repr=False)

    def __str__(self) -> str:
        lines = [self._table] if self._table else []
        if self.best:
            lines.append(f"The winner has {describe(self.best)}, and is in {self.path / 'best.yaml'}")
        lines += [f"Failed: {name}: {cause}" for name, cause in self.failures.items()]
        return "\n".join(lines)


@keeping_global_generators()
def sweep(
    config: ConfigSource | Sequence[ConfigSource],
    *,
    out: str | os.PathLike[str],
    seeds: Iterable[int] | None = None,
    grid: Mapping[str, Sequence[Any]] | None = None,
    search: Mapping[str, str | Sequence[Any]] | None = None,
    trials: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    steps: int | None = None,
    updates: int | None = None,
    jobs: int = 1,
    shard: tuple[int, int] | None = None,
    metric: str = "eval_return",
    baseline: PolicyFunction | str | None = None,
) -> SweepResult:
    """Train one or more configs for each seed and each point of a grid, `jobs` runs at a time, in the folder `out`.

    The same call again skips what has finished, resumes what was cut off, and adds what is new. `grid` maps dotted
    keys to lists of values. `shard=(i, n)` takes every n-th run. `baseline` is as in `train`.

    `search` maps keys to lists, or to ranges such as `"log:1e-5:1e-2"`, in which `trials` runs maximise `metric`. The
    winner, and the config as it was, are then trained on `seeds`.
    """
    _check_counts(jobs, trials, shard, search, grid)
    root, seeds = Path(out).expanduser().resolve(), check_seeds(seeds)
    sources = [config] if isinstance(config, str | os.PathLike | Mapping) else list(config)
    budgets = {ENV_STEPS.key: steps, UPDATES.key: updates}
    changes = {**(overrides or {}), **{key: budget for key, budget in budgets.items() if budget is not None}}
    if baseline is not None:
        FunctionPolicy(baseline, "baseline")  # to refuse a wrong name before any run starts
        changes["baseline"] = baseline
    configs = {config_name(source): load_config(source, changes) for source in sources}
    if not sources or len(configs) < len(sources) or (search and len(configs) > 1):
        raise UsageError("A sweep takes presets or files of different names, and a search takes one")
    with log_to_stderr():
        if search:
            return _search(root, configs, search, trials or 30, seeds, jobs, metric)
        index, count = shard or (0, 1)
        planned = grid_jobs(root, configs, grid or {}, seeds)[index % count :: count]
        claim(root, configs)
        with Pool.open(jobs, len(planned)) as pool:
            pool.run_all(planned)
        return result_of(root, planned, pool.failures, metric)


def _search(
    root: Path,
    configs: dict[str, Any],
    ranges: Mapping[str, Any],
    trials: int,
    seeds: list[int] | None,
    jobs: int,
    metric: str,
) -> SweepResult:
    (config,) = configs.values()
    space = Space(ranges)
    check_point(config, {})
    cfg = compile_config(config)
    seeds = seeds or list(range(cfg.seed + 1, cfg.seed + 1 + _FRESH_SEEDS))
    if cfg.seed in seeds:
        raise UsageError(f"The trials use seed {cfg.seed}, so leave that out of --seeds, on which the winner is scored")
    if ranges.keys() & {ENV_STEPS.key, UPDATES.key, _EVAL_INTERVAL}:
        raise UsageError("Trials are compared at equal steps, so a search cannot vary the budget or eval_every_steps")
    budget = budget_of(cfg) or 0
    trial_config = load_config(
        config, {_EVAL_INTERVAL: lookup(cfg, _EVAL_INTERVAL) or max(1, budget // CHECKS), "env.stop_value": None}
    )
    trials = int(min(trials, space.size))
    space.check(trial_config)
    claim(root, configs, ranges)
    with Run(root).lock(), Pool.open(jobs, trials + 2 * len(seeds)) as pool:
        study = Search(root, trial_config, space, metric, budget)
        study.run(pool, trials)
        failures = {f"trials/{number}": x["error"] for number, x in enumerate(study.trials) if "error" in x}
        if (winner := study.winner) is None:
            raise RunError(f"No trial has finished. The first failed with: {next(iter(failures.values()))}")
        best = study.point(winner)
        write_atomically(root / "best.yaml", as_yaml(compile_config(load_config(config, best))).encode())
        log.info("Trial %d wins. Training it, and the config as it was, on fresh seeds", winner)
        points = {f"trial_{winner}": best, "unchanged": {}}
        again = [
            job(root, f"{name}/seed_{x}", trial_config, {**point, "seed": x})
            for name, point in points.items()
            for x in seeds
        ]
        pool.run_all(again)
    result = result_of(root, again, failures | pool.failures, metric)
    result.best = best
    return result


def result_of(root: Path, planned: list[Job], failures: dict[str, str], metric: str) -> SweepResult:
    runs = [each.run for each in planned if each.is_finished]
    table = as_text(compare(read_groups(run.path for run in runs), metric)) if runs else ""
    return SweepResult(root, runs, failures, _table=table)


def _check_counts(jobs: int, trials: int | None, shard: tuple[int, int] | None, search: object, grid: object) -> None:
    for name, value in (("jobs", jobs), ("trials", 1 if trials is None else trials)):
        if type(value) is not int or not 1 <= value <= MOST_RUNS:
            raise UsageError(f"{name} is {value!r}, but it should be a whole number from 1 to {MOST_RUNS:,}")
    if shard and not (len(shard) == 2 and 0 <= shard[0] <= shard[1] > 0):
        raise UsageError(f"The shard is {'/'.join(map(str, shard))}; give I/N, with I from 0 to N - 1, or from 1 to N")
    if search and (grid or shard):
        raise UsageError("--search goes with neither --grid nor --shard; give a grid's values as choices, a,b")
    if trials and not search:
        raise UsageError("--trials counts the runs of a --search; add one, or use --seeds")
    if launched_processes() > 1:
        raise UsageError("A sweep starts its own processes; run it without torchrun, and split it with --shard")
