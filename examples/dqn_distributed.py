"""DQN on CartPole as a learner, an evaluator and any number of collectors.

    rlpipe launch --package examples --main dqn_distributed.main --parallel-workers 4

Run directly, it launches those four itself. docs/distributed.md spreads them over several machines.
"""

import gymnasium

from rlpipe.config import compile_config, load_config
from rlpipe.data import ReplayBuffer
from rlpipe.envs import EnvAdapter, SerialEnvManager
from rlpipe.framework import Role, launch, task
from rlpipe.framework.middleware import (
    CkptSaver,
    ContextExchanger,
    ModelExchanger,
    OffPolicyLearner,
    StepCollector,
    data_pusher,
    eps_greedy_handler,
    interaction_evaluator,
)
from rlpipe.policy import DQNPolicy
from rlpipe.utils import set_pkg_seed

ROLES = {0: Role.LEARNER, 1: Role.EVALUATOR}


def main():
    cfg = compile_config(load_config("cartpole_dqn", {"exp_name": "runs/example_distributed", "env.stop_value": 200}))
    set_pkg_seed(cfg.seed)
    policy = DQNPolicy(cfg.policy)
    replay = ReplayBuffer(cfg.policy.other.replay_buffer.replay_buffer_size)

    def envs(count):  # they start on first use, so a node steps only those of its own role
        return SerialEnvManager([lambda: EnvAdapter(gymnasium.make(cfg.env.env_id))] * count)

    with task.start():
        if task.router.is_active:
            task.add_role(ROLES.get(task.router.node_id, Role.COLLECTOR))
        task.use(ContextExchanger())
        task.use(ModelExchanger(policy.model))
        task.use(interaction_evaluator(cfg, policy.eval_mode, envs(cfg.env.evaluator_env_num)))
        task.use(eps_greedy_handler(cfg))
        task.use(StepCollector(cfg, policy.collect_mode, envs(cfg.env.collector_env_num)))
        task.use(data_pusher(cfg, replay))
        task.use(OffPolicyLearner(cfg, policy.learn_mode, replay))
        task.use(CkptSaver(policy))
        task.run()


if __name__ == "__main__":
    launch(main, parallel_workers=4)
