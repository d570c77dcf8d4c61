"""Starting from an expert: labelling the learner's steps, and training a clone's critic first."""

import re
from pathlib import Path
from typing import Any

from rlpipe.config.schema import Config
from rlpipe.config.stored_policy import read_policy
from rlpipe.data.batch import Batch, to_arrays
from rlpipe.data.columns import like
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.framework.context import OnlineRLContext
from rlpipe.framework.hooks import Role
from rlpipe.framework.middleware.base import Bundled
from rlpipe.framework.runtime import Task
from rlpipe.framework.session.setup import Uses
from rlpipe.policy.base import Policy, policy_of
from rlpipe.policy.experts import FunctionExpert, PolicyExpert
from rlpipe.utils.errors import RunError, UsageError

_TRIAL_STEPS = 20


class expert_labeler(Bundled):
    """Replaces each action in `ctx.trajectories` by the one that `policy.expert` takes for that observation."""

    reads = ("trajectories",)

    def __init__(self, cfg: Config) -> None:
        self.uses, self._trust = Uses(cfg=cfg), cfg.is_trusted
        self._name: str = cfg.policy.get("expert") or ""
        if not self._name:
            raise UsageError("DAgger needs an expert; set policy.expert to module:function, or to a run's folder")

    def on_start(self, task: Task) -> None:
        """Let the expert take a few steps, so that a faulty one is refused before the run has a folder."""
        envs = task.setup.envs
        if envs is None:
            raise UsageError("expert_labeler labels what a collector gives; add one")
        self._expert = self._load(envs.description)
        obs = envs.reset(range(envs.num_envs))
        try:
            for _ in range(_TRIAL_STEPS):
                obs = envs.step(self._expert.act(Batch(envs.description.inputs(obs)))).obs
        except RunError as error:
            raise UsageError(str(error)) from error
        if not task.has_role(Role.COLLECTOR):
            envs.close()

    def __call__(self, ctx: OnlineRLContext) -> None:
        rollout = self.trajectories(ctx)
        rollout.action = like(rollout.action, self._expert.label(to_arrays(rollout)))

    def state_dict(self) -> dict[str, Any]:
        return self._expert.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._expert.load_state_dict(state)

    def _load(self, env: EnvDescription) -> FunctionExpert | PolicyExpert:
        if not Path(self._name).is_absolute():
            return FunctionExpert(self._name, env)
        policy, trained_in = read_policy(self._name, trust=self._trust)
        trained_in.check_same_spaces(env, f"The expert {self._name}", env.name)
        return PolicyExpert(policy)


class critic_warmup(Bundled):
    """Holds the actor still for the first `policy.learn.critic_warmup` env steps, in which only the critic learns.

    The critic's parameters are those with `critic` or `value` in their name.
    """

    reads = ()

    def __init__(self, policy: Policy[Any]) -> None:
        self.policy = policy_of(policy)
        self.uses = Uses(policy=self.policy)
        self._held: list[str] = []
        if not any(_is_critic(name) for name, _ in self.policy.model.named_parameters()):
            raise UsageError(
                "policy.learn.critic_warmup trains the parameters with critic or value in their name, but "
                f"{type(self.policy.model).__name__} has none; set it to 0, or for DQN set policy.model.dueling"
            )

    def __call__(self, ctx: OnlineRLContext) -> None:
        model, is_warming_up = self.policy.model, ctx.env_step <= self.policy.settings.learn.critic_warmup
        if is_warming_up == bool(self._held):
            return
        if is_warming_up:
            self._held = [
                name for name, each in model.named_parameters() if each.requires_grad and not _is_critic(name)
            ]
        for name in self._held:
            model.get_parameter(name).requires_grad_(not is_warming_up)
        if not is_warming_up:
            self._held = []

    def state_dict(self) -> dict[str, Any]:
        return {"held": self._held}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._held = state["held"]


def _is_critic(name: str) -> bool:
    return re.search("critic|value", name) is not None
