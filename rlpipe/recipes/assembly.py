"""Find a config's recipe, and complete its list of middleware for the way in which it is run."""

from collections.abc import Callable, Sequence
from typing import Any

from rlpipe.config.schema import Config
from rlpipe.framework import middleware as mw
from rlpipe.framework.core import Pipeline
from rlpipe.framework.hooks import Middleware, Role
from rlpipe.framework.overlap import overlapped
from rlpipe.framework.runtime import current_task
from rlpipe.framework.stage import Stage
from rlpipe.policy.base import Policy, algorithm_name
from rlpipe.policy.registry import algorithm
from rlpipe.recipes.dagger import dagger
from rlpipe.recipes.off_policy import off_policy
from rlpipe.recipes.offline import offline
from rlpipe.recipes.on_policy import on_policy
from rlpipe.utils.errors import UsageError
from rlpipe.utils.imports import as_name, import_name

Recipe = Callable[[Config, Policy[Any]], list[Middleware]]

_BUNDLED: dict[str, Recipe] = {"on_policy": on_policy, "off_policy": off_policy, "offline": offline, "dagger": dagger}


def find_recipe(cfg: Config, kind: type[Policy[Any]]) -> Recipe:
    """The recipe that the config names, or else the algorithm's own."""
    recipe = cfg.recipe or kind.recipe
    if recipe is None:
        if not kind.Settings.collects:
            return offline
        return on_policy if kind.on_policy else off_policy
    if isinstance(recipe, str):
        if ":" not in recipe and recipe not in _BUNDLED:
            raise UsageError(
                f"recipe is {recipe!r}; choose from {', '.join(_BUNDLED)}, or name yours as module:function"
            )
        recipe = _BUNDLED.get(recipe) or import_name(recipe, "recipe")
    if not callable(recipe):
        raise UsageError(f"recipe is {cfg.recipe or kind.recipe}, which is not a function of a config and a policy")
    return recipe


def pipeline(
    cfg: Config, policy: Policy[Any] | None = None, exchanges: bool = False, middleware: Sequence[Middleware] = ()
) -> list[Middleware]:
    """Return the middleware that `rlpipe.train` runs: the config's recipe, with any overlap.

    `middleware` go between collecting and learning. With `exchanges`, the list is for this node of a job.
    """
    policy = policy or algorithm(cfg.policy.type)(cfg.policy)
    recipe = find_recipe(cfg, type(policy))
    steps = recipe(cfg, policy)
    if not isinstance(steps, list | tuple):
        raise UsageError(f"The recipe {as_name(recipe)} must return a list of middleware, not {steps!r:.80}")
    steps = [part for each in steps for part in (each.stages if isinstance(each, Pipeline) else [each])]
    place = _before_learning([Stage(each) for each in steps])
    steps = [*steps[:place], *middleware, *steps[place:]]
    if policy.settings.collects and not any(_may_collect(Stage(each)) for each in steps):
        raise UsageError(
            f"{algorithm_name(type(policy))} counts env steps, but no middleware of the recipe takes any, so the run "
            "would never end; add recipes.collection(cfg, policy), or use an offline algorithm"
        )
    if exchanges:
        return [mw.ContextExchanger(), mw.ModelExchanger(policy.model), *_for_this_node(steps)]
    return overlapped(steps) if cfg.async_mode else steps


def _may_collect(stage: Stage) -> bool:
    return stage.role is Role.COLLECTOR or stage.writes is None or "env_step" in stage.writes


def _before_learning(stages: list[Stage]) -> int:
    """The place after the last collecting middleware, or without any, before the trainer."""
    if collecting := [index for index, stage in enumerate(stages) if stage.role is Role.COLLECTOR]:
        return collecting[-1] + 1
    return next((index for index, stage in enumerate(stages) if "train_iter" in (stage.writes or ())), len(stages))


def _for_this_node(steps: list[Middleware]) -> list[Middleware]:
    """Middleware without a role run on the learner only."""
    stages = [Stage(each) for each in steps]
    if not any(stage.role is Role.COLLECTOR for stage in stages):
        raise UsageError("No middleware of the recipe has the collector role; give one that, or remove --collectors")
    for stage in stages[: _before_learning(stages)]:
        if stage.role is None:
            raise UsageError(f"{stage.name} comes before the collector, so in a job it needs a role; give it one")
    learns = current_task().has_role(Role.LEARNER)
    return [each for each, stage in zip(steps, stages, strict=True) if stage.role or learns]
