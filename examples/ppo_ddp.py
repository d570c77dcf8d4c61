"""PPO on CartPole, on as many data-parallel ranks as torchrun starts.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/ppo_ddp.py
"""

import gymnasium as gym

from rlpipe.config import compile_config, load_config
from rlpipe.envs import SerialEnvManager
from rlpipe.framework import task
from rlpipe.framework.middleware import (
    CkptSaver,
    StepCollector,
    ddp_termination_checker,
    gae_estimator,
    interaction_evaluator,
    multistep_trainer,
)
from rlpipe.model import VAC
from rlpipe.policy import PPOPolicy
from rlpipe.utils import DistContext, get_rank, get_world_size, set_pkg_seed


def cartpoles(count):
    return SerialEnvManager([lambda: gym.make("CartPole-v1")] * count)


def main():
    with DistContext(), task.start():
        config = load_config("cartpole_ppo", {"exp_name": "runs/ppo_ddp"})
        # These two are per rank. Dividing them keeps the work of an update the same on any number of ranks.
        config.policy.collect.n_sample //= get_world_size()
        config.policy.learn.batch_size //= get_world_size()
        cfg = compile_config(config)
        set_pkg_seed(cfg.seed)
        policy = PPOPolicy(cfg.policy, VAC(**cfg.policy.model))

        if get_rank() == 0:
            task.use(interaction_evaluator(cfg, policy.eval_mode, cartpoles(cfg.env.evaluator_env_num)))
        task.use(StepCollector(cfg, policy.collect_mode, cartpoles(cfg.env.collector_env_num)))
        task.use(gae_estimator(cfg, policy.collect_mode))
        task.use(multistep_trainer(policy.learn_mode))
        task.use(CkptSaver(policy))
        task.use(ddp_termination_checker(max_env_step=100_000))
        task.run()


if __name__ == "__main__":
    main()
