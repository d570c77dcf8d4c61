"""DQN on CartPole, composed by hand. It stops once an evaluation lasts 200 steps on average."""

import gymnasium

from rlpipe.config import compile_config, load_config
from rlpipe.data import ReplayBuffer
from rlpipe.envs import EnvAdapter, SerialEnvManager
from rlpipe.framework import task
from rlpipe.framework.middleware import (
    CkptSaver,
    OffPolicyLearner,
    StepCollector,
    data_pusher,
    eps_greedy_handler,
    interaction_evaluator,
)
from rlpipe.model import DQN
from rlpipe.policy import DQNPolicy
from rlpipe.utils import set_pkg_seed


def main():
    cfg = compile_config(load_config("cartpole_dqn", {"exp_name": "runs/example_dqn", "env.stop_value": 200}))
    set_pkg_seed(cfg.seed)
    policy = DQNPolicy(cfg.policy, DQN(**cfg.policy.model))
    replay = ReplayBuffer(cfg.policy.other.replay_buffer.replay_buffer_size)

    def envs(count):
        return SerialEnvManager([lambda: EnvAdapter(gymnasium.make(cfg.env.env_id))] * count)

    with task.start():
        task.use(interaction_evaluator(cfg, policy.eval_mode, envs(cfg.env.evaluator_env_num)))
        task.use(eps_greedy_handler(cfg))
        task.use(StepCollector(cfg, policy.collect_mode, envs(cfg.env.collector_env_num)))
        task.use(data_pusher(cfg, replay))
        task.use(OffPolicyLearner(cfg, policy.learn_mode, replay))
        task.use(CkptSaver(policy))
        task.run()


if __name__ == "__main__":
    main()
