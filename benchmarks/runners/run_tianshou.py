"""Time Tianshou 2 on the work of an rlpipe config, with its collector and its updates but not its trainer's logging."""

import gymnasium
import torch
from stopwatch import Stopwatch
from tianshou.algorithm import DQN, PPO, SAC
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.modelfree.reinforce import DiscreteActorPolicy
from tianshou.algorithm.modelfree.sac import AutoAlpha, SACPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.utils.net import continuous, discrete
from tianshou.utils.net.common import Net
from tianshou.utils.torch_utils import policy_within_training_step, torch_train_mode


def make_env(env_id):
    if "NoFrameskip" not in env_id:
        return gymnasium.make(env_id)
    from tianshou.env.atari.atari_wrapper import wrap_deepmind

    return wrap_deepmind(gymnasium.make(f"ale_py:{env_id}"))


def ppo(policy, env, adam):
    shape, actions, sizes = env.observation_space.shape, env.action_space.n, policy["model"]["encoder_hidden_size_list"]
    if len(shape) == 3:
        from tianshou.env.atari.atari_network import DQNet, ScaledObsInputActionReprNet

        bodies = [ScaledObsInputActionReprNet(DQNet(*shape, actions, True, output_dim_added_layer=sizes[-1]))] * 2
    else:
        bodies = [Net(state_shape=shape, hidden_sizes=sizes, activation=torch.nn.Tanh) for _ in range(2)]
    actor = discrete.DiscreteActor(preprocess_net=bodies[0], action_shape=actions, softmax_output=False)
    return PPO(
        policy=DiscreteActorPolicy(actor=actor, action_space=env.action_space),
        critic=discrete.DiscreteCritic(preprocess_net=bodies[1]),
        optim=adam,
        ent_coef=policy["learn"]["entropy_weight"],
        max_grad_norm=0.5,
    )


def dqn(policy, env, adam):
    sizes, eps = policy["model"]["encoder_hidden_size_list"], policy["other"]["eps"]["end"]
    net = Net(state_shape=env.observation_space.shape, action_shape=env.action_space.n, hidden_sizes=sizes)
    acting = DiscreteQLearningPolicy(model=net, action_space=env.action_space, eps_training=eps)
    return DQN(policy=acting, optim=adam, target_update_freq=policy["learn"]["target_update_freq"])


def sac(policy, env, adam):
    actions = env.action_space.shape
    body = {"state_shape": env.observation_space.shape, "hidden_sizes": policy["model"]["encoder_hidden_size_list"]}
    actor = continuous.ContinuousActorProbabilistic(
        preprocess_net=Net(**body), action_shape=actions, unbounded=True, conditioned_sigma=True
    )
    return SAC(
        policy=SACPolicy(actor=actor, action_space=env.action_space),
        policy_optim=adam,
        critic=continuous.ContinuousCritic(preprocess_net=Net(**body, action_shape=actions, concat=True)),
        critic_optim=adam,
        alpha=AutoAlpha(-actions[0], 0.0, adam),
    )


if __name__ == "__main__":
    watch = Stopwatch()
    env_id, count = watch.config["env"]["env_id"], watch.config["env"]["collector_env_num"]
    policy = watch.config["policy"]
    learn, n_sample, on_policy = policy["learn"], policy["collect"]["n_sample"], policy["type"] == "ppo"
    if "CartPole" in env_id:
        torch.set_num_threads(1)
    make = {"ppo": ppo, "dqn": dqn, "sac": sac}[policy["type"]]
    algorithm = make(policy, make_env(env_id), AdamOptimizerFactory(lr=learn["learning_rate"]))
    buffer = VectorReplayBuffer(n_sample if on_policy else 20_000, count)
    collector = Collector(algorithm, DummyVectorEnv([lambda: make_env(env_id)] * count), buffer, not on_policy)
    collector.reset()
    with policy_within_training_step(algorithm.policy):
        while not watch.lap(collector.collect_step):
            collector.collect(n_step=n_sample)
            with torch_train_mode(algorithm):
                if on_policy:
                    algorithm.update(buffer, learn["batch_size"], learn["epoch_per_collect"])
                    collector.reset_buffer(keep_statistics=True)
                elif collector.collect_step >= policy["random_collect_size"]:
                    for _ in range(learn["update_per_collect"]):
                        algorithm.update(buffer, learn["batch_size"])
    watch.report()
