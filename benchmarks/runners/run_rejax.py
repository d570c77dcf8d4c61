"""Time Rejax on the work of an rlpipe config. gymnax's env, replay and the updates are one XLA program."""

import math
import os

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import rejax
from rejax.buffers import ReplayBuffer
from stopwatch import Stopwatch

UPDATES_PER_CALL = 128  # enough that returning to Python costs nothing


def sample_uniformly(buffer, count, key):
    """Draw rows with replacement, as rlpipe does. Rejax's own sampler is far slower: it reads the whole buffer."""
    rows = jax.random.randint(key, [count], minval=0, maxval=buffer.num_entries)
    return jax.tree.map(lambda array: array[rows], buffer.data)


def ppo(policy, common):
    model, learn, n_sample = policy["model"], policy["learn"], policy["collect"]["n_sample"]
    algorithm = rejax.PPO.create(
        agent_kwargs={"hidden_layer_sizes": model["encoder_hidden_size_list"], "activation": model["activation"]},
        num_steps=n_sample // common["num_envs"],
        num_minibatches=n_sample // learn["batch_size"],
        num_epochs=learn["epoch_per_collect"],
        ent_coef=learn["entropy_weight"],
        max_grad_norm=0.5,
        **common,
    )
    return algorithm, algorithm.num_epochs * algorithm.num_minibatches


def replay_settings(policy):
    """An iteration steps each env once, so the workload's `n_sample` must be its number of envs."""
    return {
        "num_epochs": policy["learn"]["update_per_collect"],
        "batch_size": policy["learn"]["batch_size"],
        "fill_buffer": policy["random_collect_size"],
    }


def dqn(policy, common):
    model, learn, other = policy["model"], policy["learn"], policy["other"]
    algorithm = rejax.DQN.create(
        agent_kwargs={"activation": model["activation"]},
        buffer_size=other["replay_buffer"]["replay_buffer_size"],
        eps_start=other["eps"]["start"],
        eps_end=other["eps"]["end"],
        target_update_freq=learn["target_update_freq"] * common["num_envs"] // learn["update_per_collect"],  # env steps
        polyak=0.0,
        ddqn=True,
        **replay_settings(policy),
        **common,
    )
    network = algorithm.agent.clone(hidden_layer_sizes=tuple(model["encoder_hidden_size_list"]))  # `create` has no say
    return algorithm.replace(agent=network), algorithm.num_epochs


def sac(policy, common):
    algorithm = rejax.SAC.create(
        hidden_layer_sizes=policy["model"]["encoder_hidden_size_list"],
        buffer_size=100_000,
        polyak=1 - policy["learn"]["target_theta"],
        **replay_settings(policy),
        **common,
    )
    return algorithm, algorithm.num_epochs


if __name__ == "__main__":
    watch = Stopwatch()
    env, policy = watch.config["env"], watch.config["policy"]
    ReplayBuffer.sample = sample_uniformly
    common = {
        "env": env["env_id"],
        "num_envs": env["collector_env_num"],
        "learning_rate": policy["learn"]["learning_rate"],
    }
    algorithm, updates_per_iteration = {"ppo": ppo, "dqn": dqn, "sac": sac}[policy["type"]](policy, common)
    iterations = math.ceil(UPDATES_PER_CALL / updates_per_iteration)

    @jax.jit
    def train(state):
        return jax.lax.fori_loop(0, iterations, lambda index, state: algorithm.train_iteration(state), state)

    # NumPy's arrays have no weak types, with which the second call would compile again.
    state = jax.device_get(jax.jit(algorithm.init_state)(jax.random.PRNGKey(0)))
    while not watch.lap(int(state.global_step)):
        state = jax.block_until_ready(train(state))
    watch.report()
