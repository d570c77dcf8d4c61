"""PPO on CartPole, with its settings in the script. Each rollout is learned from and then dropped."""

import gymnasium

from rlpipe.config import compile_config
from rlpipe.envs import SerialEnvManager
from rlpipe.framework import task
from rlpipe.framework.middleware import (
    CkptSaver,
    StepCollector,
    gae_estimator,
    interaction_evaluator,
    multistep_trainer,
    online_logger,
    termination_checker,
)
from rlpipe.policy import PPOPolicy
from rlpipe.utils import set_pkg_seed

SETTINGS = {
    "exp_name": "runs/example_ppo",
    "env": {"env_id": "CartPole-v1", "stop_value": 200},
    "policy": {
        "type": "ppo",
        "model": {"encoder_hidden_size_list": [64], "activation": "tanh", "share_encoder": False},
        "collect": {"n_sample": 256, "discount_factor": 0.98, "gae_lambda": 0.8},
        "learn": {"batch_size": 256, "learning_rate": 1e-3},
        "eval": {"evaluator": {"eval_freq": 40}},
    },
}


def main():
    cfg = compile_config(SETTINGS)
    set_pkg_seed(cfg.seed)
    policy = PPOPolicy(cfg.policy)  # builds the bundled model from cfg.policy.model

    def envs(count):
        return SerialEnvManager([lambda: gymnasium.make(cfg.env.env_id)] * count)

    with task.start():
        task.use(interaction_evaluator(cfg, policy.eval_mode, envs(cfg.env.evaluator_env_num)))
        task.use(StepCollector(cfg, policy.collect_mode, envs(cfg.env.collector_env_num)))
        task.use(gae_estimator(cfg, policy.collect_mode))
        task.use(multistep_trainer(policy.learn_mode))
        task.use(CkptSaver(policy))
        task.use(online_logger())
        task.use(termination_checker(max_env_step=50_000))
        task.run()


if __name__ == "__main__":
    main()
