"""The loop of an algorithm that learns from each fresh rollout."""

from typing import Any

from rlpipe.config.schema import Config
from rlpipe.framework import middleware as mw
from rlpipe.framework.context import OnlineRLContext
from rlpipe.framework.hooks import Middleware, Role
from rlpipe.policy.actor_critic import HasValues
from rlpipe.policy.base import Policy, algorithm_name
from rlpipe.recipes.parts import collection, evaluation, find_reward_model, warm_up
from rlpipe.utils.errors import UsageError


def on_policy(cfg: Config, policy: Policy[Any]) -> list[Middleware]:
    """Evaluate, collect a rollout, estimate its advantages, learn from it, and save checkpoints."""
    if not policy.on_policy and policy.settings.get("other", {}).get("replay_buffer"):
        name = algorithm_name(type(policy))
        raise UsageError(f"{name} learns from replay, which the on_policy recipe lacks; use off_policy")
    steps: list[Middleware] = [*evaluation(cfg, policy), *collection(cfg, policy), mw.health_checker(cfg, policy)]
    if bonus := find_reward_model(cfg, policy):
        steps += [mw.reward_trainer(cfg, bonus), mw.reward_estimator(cfg, bonus)]
    if policy.settings.get("constraints"):
        steps.append(mw.lagrange_penalty(cfg))
    steps.append(mw.gae_estimator(cfg, policy.collect_mode) if isinstance(policy, HasValues) else pass_rollout)
    return [*steps, *warm_up(policy), mw.multistep_trainer(cfg, policy.learn_mode), mw.CkptSaver(policy)]


@mw.middleware(role=Role.LEARNER, reads=["trajectories"], writes=["train_data"])
def pass_rollout(ctx: OnlineRLContext) -> None:
    """Makes the rollout the training data, for an algorithm that needs no advantages."""
    ctx.train_data = ctx.trajectories
