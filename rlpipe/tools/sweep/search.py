"""Hyperparameter search with Optuna's TPE sampler and median pruning. `trials.json` holds all of its state."""

import logging
import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rlpipe.config.loading import parse_assignment
from rlpipe.tools.sweep.plan import Job, check_point, job, read_record, write_record
from rlpipe.tools.sweep.pool import Pool
from rlpipe.utils.clock import clock_of
from rlpipe.utils.errors import UsageError
from rlpipe.utils.lazy import require
from rlpipe.utils.seeding import integer_seeds, seed_sequence

log = logging.getLogger(__name__)

CHECKS = 10
"""How often a trial is compared with the others. It may be pruned from the third time on."""

_RANGES = ("log", "uniform", "int")


class Space:
    """For each key, a range as `log:LOW:HIGH`, `uniform:LOW:HIGH` or `int:LOW:HIGH`, or a list of choices."""

    def __init__(self, search: Mapping[str, str | Sequence[Any]]) -> None:
        self._optuna = require("optuna", "search")
        self._choices = {key: values for key, values in search.items() if not isinstance(values, str)}
        self.distributions = {key: self._distribution(key, values) for key, values in search.items()}

    @property
    def size(self) -> float:
        """The number of different points."""
        whole = self._optuna.distributions.IntDistribution
        ranges = (x for key, x in self.distributions.items() if key not in self._choices)
        spans = [x.high - x.low + 1 if isinstance(x, whole) else math.inf for x in ranges]
        return float(math.prod([*spans, *map(len, self._choices.values())]))

    def point(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """The settings that Optuna's parameters stand for. It chooses by index, since a choice may be a list."""
        return {key: self._choices[key][value] if key in self._choices else value for key, value in params.items()}

    def check(self, config: Any) -> None:
        """Validate the config with each choice and each end of a range, with the other keys at their first values."""
        edges = {key: getattr(x, "choices", None) or (x.low, x.high) for key, x in self.distributions.items()}
        first = {key: values[0] for key, values in edges.items()}
        for key, values in edges.items():
            for value in values:
                check_point(config, self.point(first | {key: value}))

    def _distribution(self, key: str, values: Any) -> Any:
        kinds = self._optuna.distributions
        if not isinstance(values, str):
            if not isinstance(values, Sequence) or len(values) < 2:
                raise UsageError(f"--search {key} needs two or more choices, or a range such as log:1e-5:1e-2")
            return kinds.CategoricalDistribution(range(len(values)))
        kind, *words = values.split(":")
        ends = [parse_assignment(f"{key}={word}")[1] for word in words if word]
        is_number = all(type(end) in (int, float) and math.isfinite(end) for end in ends)
        if kind not in _RANGES or len(ends) != 2 or not is_number or (kind == "int" and (ends[0] % 1 or ends[1] % 1)):
            raise UsageError(f"--search {key} is {values}; write log:LOW:HIGH, uniform:LOW:HIGH, int:LOW:HIGH or a,b")
        if ends[0] >= ends[1] or (kind == "log" and ends[0] <= 0):
            raise UsageError(f"--search {key} is {values}, which is empty; LOW must be below HIGH, and for log above 0")
        if kind == "int":
            return kinds.IntDistribution(*map(int, ends))
        return kinds.FloatDistribution(*ends, log=kind == "log")


class Search:
    """Trials of `config`, scored by the last value of `metric`. Each is a dict of `params`, `state` and `curve`."""

    def __init__(self, root: Path, config: Any, space: Space, metric: str, budget: int) -> None:
        self._root, self._config, self._space, self._metric, self._budget = root, config, space, metric, budget
        self._optuna, self._path = require("optuna", "search"), root / "trials.json"
        stored: dict[str, Any] = read_record(self._path) if self._path.exists() else {"trials": []}
        self.trials: list[dict[str, Any]] = stored["trials"]
        if self.winner is not None and stored.get("metric", metric) != metric:
            raise UsageError(
                f"{root} holds another sweep, a search by {stored['metric']}. Name a new folder with --out"
            )
        for trial in self.trials:
            if trial["state"] == "failed" and "NaN" not in trial["error"]:  # the cause may not lie in its settings
                trial["state"] = "running"
                del trial["error"]
        self._sizes: dict[int, int] = {}  # of each trial's metrics, when they were last read

    @property
    def winner(self) -> int | None:
        complete = [number for number, trial in enumerate(self.trials) if trial["state"] == "complete"]
        return max(complete, key=lambda number: self.trials[number]["score"], default=None)

    def point(self, number: int) -> dict[str, Any]:
        return self._space.point(self.trials[number]["params"])

    def run(self, pool: Pool, count: int) -> None:
        waiting = [number for number, trial in enumerate(self.trials) if trial["state"] == "running"]
        pool.done = len(self.trials) - len(waiting)
        running: dict[int, Job] = {}
        while waiting or running or len(self.trials) < count:
            while pool.has_room and (waiting or len(self.trials) < count):
                number = waiting.pop(0) if waiting else self._suggest()
                running[number] = job(self._root, f"trials/{number}", self._config, self.point(number))
                pool.start(running[number])
            ended = {each.name for each in pool.wait()}
            for number, each in list(running.items()):
                if self._update_trial(number, each, each.name in ended, pool.failures.get(each.name)):
                    del running[number]
                    if each.name not in ended:
                        pool.drop(each)

    def _suggest(self) -> int:
        """Add a trial, and return its number. That seeds the sampler, so an interrupted search resumes exactly."""
        seed = integer_seeds(seed_sequence(self._config.get("seed", 0), "search", len(self.trials)), 1)[0]
        params = self._study(seed).ask(self._space.distributions).params
        at_random = self._study(seed, at_random=True)
        while any(params == trial["params"] for trial in self.trials):  # on one seed, it would be the same run
            params = at_random.ask(self._space.distributions).params
        self.trials.append({"params": params, "state": "running", "curve": []})
        self._save()
        return len(self.trials) - 1

    def _update_trial(self, number: int, each: Job, has_ended: bool, failure: str | None) -> bool:
        """Whether the trial is over. Its rows are judged in order, so the outcome does not depend on when we look."""
        trial, path = self.trials[number], each.run.metrics_path
        size = path.stat().st_size if path.exists() else 0
        if size == self._sizes.get(number) and not has_ended:
            return False
        self._sizes[number] = size
        rows = [row for row in each.run.metrics if row.get(self._metric) is not None]
        clock = clock_of(rows)
        for check in range(len(trial["curve"]) + 1, CHECKS):
            if row := next((row for row in rows if row[clock.counter] >= check * (self._budget // CHECKS)), None):
                trial["curve"].append(row[self._metric])
                if self._should_prune(trial):
                    return self._conclude(number, "pruned", f"is pruned at {clock.unit} {row[clock.counter]:,}")
        if not has_ended:
            return False
        if failure:
            trial["error"] = failure
            return self._conclude(number, "failed", "has failed")
        if not rows:
            known = ", ".join(dict.fromkeys(name for row in each.run.metrics for name in row))
            raise UsageError(f"{each.folder} has no metric {self._metric}; give --metric one of {known}")
        trial["score"] = rows[-1][self._metric]
        return self._conclude(number, "complete", f"scores {trial['score']:.4g}")

    def _should_prune(self, trial: dict[str, Any]) -> bool:
        pruner = self._optuna.pruners.MedianPruner(n_startup_trials=5, n_warmup_steps=3)
        return bool(pruner.prune(self._study(0), self._as_optuna_trial(trial)))

    def _conclude(self, number: int, state: str, news: str) -> bool:
        self.trials[number]["state"] = state
        self._save()
        log.info("Trial %d %s: %s", number, news, describe(self.point(number)))
        return True

    def _study(self, seed: int, at_random: bool = False) -> Any:
        optuna, level = self._optuna, self._optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        try:
            with warnings.catch_warnings(action="ignore"):
                sampler = optuna.samplers.RandomSampler if at_random else optuna.samplers.TPESampler
                study = optuna.create_study(direction="maximize", sampler=sampler(seed=seed))
        finally:
            optuna.logging.set_verbosity(level)
        study.add_trials(self._as_optuna_trial(trial) for trial in self.trials if trial["state"] != "running")
        return study

    def _as_optuna_trial(self, trial: dict[str, Any]) -> Any:
        """Convert a trial to Optuna's form. A failed one counts as pruned, so that the sampler avoids its settings."""
        states = self._optuna.trial.TrialState
        return self._optuna.trial.create_trial(
            state={"complete": states.COMPLETE, "running": states.RUNNING}.get(trial["state"], states.PRUNED),
            value=trial.get("score"),
            params=trial["params"],
            distributions=self._space.distributions,
            intermediate_values=dict(enumerate(trial["curve"], 1)),
        )

    def _save(self) -> None:
        write_record(self._path, {"metric": self._metric, "trials": self.trials})


def describe(point: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}" for key, value in point.items()
    )
