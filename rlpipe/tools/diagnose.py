"""`rlpipe.diagnose`: check a run, and try the remedies that the checks suggest."""

import logging
import os
import re
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

from torch import nn

from rlpipe.config.loading import load_config, parse_assignment
from rlpipe.config.schema import budget_of
from rlpipe.config.stored import read_config
from rlpipe.config.trust import is_own, refuse_code
from rlpipe.envs.settings import EnvSettings
from rlpipe.framework.session.display import log_to_stderr
from rlpipe.policy.registry import algorithm, find_code
from rlpipe.run.folder import Run
from rlpipe.run.origin import Origin
from rlpipe.run.verdict import Finding
from rlpipe.tools.diagnosis.checks import Diagnosis, run_checks
from rlpipe.tools.diagnosis.evidence import Allowance, Evidence, Skip
from rlpipe.tools.evaluate import env_settings
from rlpipe.tools.sweep.experiment import result_of
from rlpipe.tools.sweep.plan import check_point, job
from rlpipe.tools.sweep.pool import Pool
from rlpipe.utils.defaults import IfRecurrent, conditional_defaults
from rlpipe.utils.dotted import has, lookup, take
from rlpipe.utils.errors import UsageError
from rlpipe.utils.global_rng import keeping_global_generators
from rlpipe.utils.machine import usable_cores
from rlpipe.utils.settings import Rule

log = logging.getLogger(__name__)

Env = str | Callable[..., Any] | None

_ALLOWANCE = Allowance(steps=6000, random_steps=6000, seconds=3)
_TRIAL_SEEDS, _TRIAL_SECONDS = 3, 60


@keeping_global_generators()
def diagnose(
    run: str | os.PathLike[str] | Run,
    *,
    env: Env = None,
    model: nn.Module | None = None,
    trust: bool = False,
    try_remedies: bool = False,
) -> Diagnosis:
    """Say why a run does not learn, from its metrics and a few seconds of play with its env and weights.

    With `try_remedies`, each remedy that has a `--set` is then trained beside the unchanged settings, as a short sweep
    in the run's `remedies` folder. `env`, `model` and `trust` are as in `evaluate`.
    """
    with log_to_stderr():
        run = Run.open(run.path if isinstance(run, Run) else run)
        with closing(Evidence(run, partial(_find_env, run, env, trust), _ALLOWANCE, model, trust)) as evidence:
            result = run_checks(evidence)
        if try_remedies:
            result.trial = _try(evidence, result.findings, env, trust)
    return result


def _find_env(run: Run, env: Env, trust: bool) -> EnvSettings:
    config = read_config(run)
    if not (env or lookup(config, "env.env_id") or lookup(config, "env.eval_env_id")):
        raise Skip("the run names no env; give one with --env")
    return env_settings(run, None, env, {}, trust)


def _try(evidence: Evidence, findings: list[Finding], env: Env, trust: bool) -> str:
    """Train each remedy and the unchanged settings on the same few seeds, and return the table."""
    points: dict[str, dict[str, Any]] = {"unchanged": {}}
    for finding in findings:
        changes = dict(map(parse_assignment, re.findall(r"--set (\S+=\S+)", finding.remedy)))
        if changes not in points.values():
            points[re.sub(r"\W", "_", finding.code)] = changes
    if len(points) == 1:
        return "There is nothing to try, since no remedy is a setting."
    config, root = _trial_config(evidence, env, trust), evidence.run.path / "remedies"
    bases = {name: _base_for(config, changes) for name, changes in points.items()}
    for name, changes in points.items():
        check_point(bases[name], changes)
    folder = root / f"{budget_of(config)}_of_{evidence.count(evidence.clock.counter)}"  # anew after a resume
    first = config.get("seed", 0) + 1
    planned = [
        job(folder, f"{name}/seed_{seed}", bases[name], {**changes, "seed": seed})
        for seed in range(first, first + _TRIAL_SEEDS)
        for name, changes in points.items()
    ]
    log.info("Training %d runs of %s %ss in %s", len(planned), f"{budget_of(config):,}", evidence.clock.unit, folder)
    with Pool.open(min(usable_cores(), len(planned)), len(planned)) as pool:
        pool.run_all(planned)
    return str(result_of(folder, planned, pool.failures, "eval_return"))


def _base_for(config: Any, changes: dict[str, Any]) -> Any:
    """With a memory, the keys that have other defaults for one take those. The run's would train many times slower."""
    if "policy.model.rnn" not in changes:
        return config
    config = load_config(config)
    for key, default in conditional_defaults(algorithm(lookup(config, "policy.type")).Settings):
        if isinstance(default, IfRecurrent):
            take(config, f"policy.{key}")
    return config


def _trial_config(evidence: Evidence, env: Env, trust: bool) -> Any:
    """The run's config, with a budget that takes it about a minute at most."""
    run = evidence.run
    origin, config = Origin.read(run), read_config(run)
    unsaved = set(origin.train.unsaved_arguments if origin.train else ["pipeline"]) - ({"env"} if env else set())
    if unsaved:
        raise UsageError(
            f"--try trains from config.yaml, which lacks this run's {min(unsaved)}; try the remedy yourself"
        )
    config |= {"trackers": [], "baseline": None}
    if trust or is_own(run, config):
        find_code(lookup(config, "policy.type"), origin.code)
    else:
        refuse_code(config, run.path, ["env.env_id"] if env else [])
    schema = algorithm(lookup(config, "policy.type")).Settings
    for key in schema.keys_with(Rule.FROM_ENV):  # a remedy may change the observation's shape
        if has(config, f"policy.{key}"):
            take(config, f"policy.{key}")
    done = evidence.count(schema.clock.counter)
    speed = done / max([1e-9, *evidence.metric("wall_seconds")])
    budget = max(1, int(min(budget_of(config) or done, speed * _TRIAL_SECONDS)))
    changes = {schema.clock.key: budget, "env.stop_value": None, "policy.eval.evaluator.eval_every_steps": budget}
    return load_config(config, changes | ({"env.env_id": env} if env else {}))
