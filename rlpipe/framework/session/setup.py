"""What a run is made of, gathered from the declarations of its middleware."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from rlpipe.config.schema import Config
from rlpipe.envs.managers.base import EnvManager
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.framework.hooks import Hooks, Role
from rlpipe.framework.stage import Stage
from rlpipe.policy.base import Policy, algorithm_name
from rlpipe.utils.clock import ENV_STEPS, Clock
from rlpipe.utils.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Uses:
    """What a middleware brings to the run. Declare it as the middleware's `uses`."""

    cfg: Config | None = None
    """The run's config. A task has a run folder only if one of its middleware brings this."""
    policy: Policy[Any] | None = None
    """A policy that it acts with or trains. Snapshots save it, and its schedules follow the budget."""
    envs: EnvManager | None = None
    """The envs that it steps. Those of a middleware with the collector role become `task.envs`."""
    describe: Callable[[], EnvDescription] | None = None
    """Returns the spaces, for a run in which no middleware has envs."""
    max_env_step: int | None = None
    """A budget of env steps. The lowest in the run applies."""
    random_steps: int = 0
    """The env steps of random actions that it takes first. Learning from replay waits for them."""

    def __post_init__(self) -> None:
        expected = [
            (self.cfg, Config, "the config that compile_config returns"),
            (self.policy, Policy, "a policy"),
            (self.envs, EnvManager, "an env manager"),
        ]
        for value, kind, what in expected:
            if value is not None and not isinstance(value, kind):
                raise UsageError(f"A middleware takes {what}, not {value!r:.80}")


class Setup:
    """The config, policies, envs and clock of a run. It is `task.setup`, and covers the middleware of all roles."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self._stages = list(stages)
        self._declared = declared = [uses_of(stage) for stage in stages]
        configs = [uses.cfg for uses in declared if uses.cfg is not None]
        self.has_config = bool(configs)
        """Whether any middleware brings a config."""
        self.cfg = configs[0] if configs else Config()
        """The first config that a middleware brings, or else the defaults."""
        self.policies = list(dict.fromkeys(uses.policy for uses in declared if uses.policy is not None))
        """Each policy, once."""
        self.managers = [uses.envs for uses in declared if uses.envs is not None]
        """The env managers of all middleware."""
        collecting = (uses_of(stage).envs for stage in stages if stage.role is Role.COLLECTOR)
        self.envs = next((envs for envs in collecting if envs is not None), None)
        """The env manager of the first collector."""
        self.random_steps = max((uses.random_steps for uses in declared), default=0)
        """The env steps of random actions with which the run starts."""

    @cached_property
    def description(self) -> EnvDescription | None:
        """The spaces of the first env manager, or else those of the dataset."""
        if self.managers:
            return self.managers[0].description
        return next((uses.describe() for uses in self._declared if uses.describe), None)

    @cached_property
    def clock(self) -> Clock:
        """The run's counter, unit and budget. A run with a collector counts env steps."""
        limits = [self.cfg.max_env_step, *(uses.max_env_step for uses in self._declared)]
        env_steps = min((limit for limit in limits if limit is not None), default=None)
        for policy in self.policies:
            clock: Clock = policy.settings.clock
            if clock == ENV_STEPS or self.envs is not None:
                continue
            if env_steps is not None:
                raise UsageError(
                    f"{algorithm_name(type(policy))} takes no env steps, so max_env_step would never end the run; "
                    f"give {clock.flag}, or set {clock.key}"
                )
            return replace(clock, budget=policy.settings[clock.key.removeprefix("policy.")])
        return replace(ENV_STEPS, budget=env_steps)

    def next_evaluations(self) -> list[tuple[str, float]]:
        """Each evaluator's `next_evaluation`. If none says, an evaluator wants the weights of every iteration."""
        evaluators = [stage for stage in self._stages if stage.role is Role.EVALUATOR]
        answers = [due for stage in evaluators if (due := stage.call_hook(Hooks.next_evaluation))]
        return [("train_iter", 0)] if evaluators and not answers else answers

    def check_evaluators(self) -> None:
        """Refuse two evaluators whose results would replace each other, and compete for `best`."""
        names = [stage.name for stage in self._stages if "eval_output" in (stage.writes or ())]
        if len(names) > 1:
            raise UsageError(
                f"{names[0]} and {names[1]} both write ctx.eval_output, but a run has one evaluation curve; "
                "remove one, or have it record its score with task.log"
            )


def uses_of(stage: Stage) -> Uses:
    if stage.uses is None:
        return Uses()
    if not isinstance(stage.uses, Uses):
        raise UsageError(f"{stage.name}.uses is {stage.uses!r:.80}; make it a Uses(cfg=..., policy=...), or rename it")
    return stage.uses
