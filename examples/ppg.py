"""PPG on CartPole. One buffer has two views: the policy learns from fresh rows, the values from older ones too."""

import gymnasium

from rlpipe.config import compile_config, load_config
from rlpipe.data import ReplayBuffer
from rlpipe.data.buffer.middleware import sample_range_view, use_time_check
from rlpipe.envs import SerialEnvManager
from rlpipe.framework import task
from rlpipe.framework.middleware import CkptSaver, OffPolicyLearner, StepCollector, gae_estimator, interaction_evaluator
from rlpipe.policy import PPGOffPolicy
from rlpipe.utils import set_pkg_seed


def newest(replay, limits):
    """A view of the newest rows, each of which it gives out only so many times."""
    view = replay.view()
    view.use(sample_range_view(view, start=-limits.replay_buffer_size))
    view.use(use_time_check(view, max_use=limits.max_use))
    return view


def main():
    cfg = compile_config(load_config("cartpole_ppg", {"exp_name": "runs/example_ppg", "env.stop_value": 200}))
    set_pkg_seed(cfg.seed)
    policy = PPGOffPolicy(cfg.policy)
    limits = cfg.policy.other.replay_buffer
    replay = ReplayBuffer(limits.value.replay_buffer_size)
    views = {name: newest(replay, limits[name]) for name in ("policy", "value")}

    def envs(count):
        return SerialEnvManager([lambda: gymnasium.make(cfg.env.env_id)] * count)

    with task.start():
        task.use(interaction_evaluator(cfg, policy.eval_mode, envs(cfg.env.evaluator_env_num)))
        task.use(StepCollector(cfg, policy.collect_mode, envs(cfg.env.collector_env_num)))
        task.use(gae_estimator(cfg, policy.collect_mode, replay))
        task.use(OffPolicyLearner(cfg, policy.learn_mode, views))
        task.use(CkptSaver(policy))
        task.run()


if __name__ == "__main__":
    main()
