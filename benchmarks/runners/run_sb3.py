"""Time Stable-Baselines3, or SBX, which is the same on JAX, on the work of an rlpipe config."""

import importlib

import torch
from stable_baselines3.common import callbacks, env_util, vec_env
from stopwatch import Stopwatch


class Timed(callbacks.BaseCallback):
    def __init__(self, watch):
        super().__init__()
        self.watch = watch

    def _on_rollout_start(self):
        self.watch.lap(self.model.num_timesteps)

    def _on_step(self):
        return self.watch.rate is None


def make_envs(env):
    if "CartPole" in env["env_id"]:
        torch.set_num_threads(1)  # its best setting for these small networks
    if "Maze" in env["env_id"]:
        return "MultiInputPolicy", env_util.make_vec_env(env["env_id"], env["collector_env_num"])
    if "NoFrameskip" not in env["env_id"]:
        return "MlpPolicy", env_util.make_vec_env(env["env_id"], env["collector_env_num"])
    envs = env_util.make_atari_env(f"ale_py:{env['env_id']}", env["collector_env_num"])
    return "CnnPolicy", vec_env.VecFrameStack(envs, env["frame_stack"])


def make_agent(sb3, config):
    """Its default networks are those of the PPO and SAC workloads."""
    kind, envs = make_envs(config["env"])
    policy = config["policy"]
    learn, steps = policy["learn"], policy["collect"]["n_sample"] // envs.num_envs
    common = {"batch_size": learn["batch_size"], "learning_rate": learn["learning_rate"], "seed": 0}
    common["device"] = policy["device"]
    if policy["type"] == "ppo":
        epochs, entropy = learn["epoch_per_collect"], learn["entropy_weight"]
        return sb3.PPO(kind, envs, n_steps=steps, n_epochs=epochs, ent_coef=entropy, **common)
    if policy.get("her"):
        common |= {"replay_buffer_class": sb3.HerReplayBuffer, "gradient_steps": learn["update_per_collect"]}
    if policy["type"] == "sac":
        return sb3.SAC(kind, envs, learning_starts=policy["random_collect_size"], **common)
    return sb3.DQN(
        kind,
        envs,
        policy_kwargs={"net_arch": policy["model"]["encoder_hidden_size_list"]},
        train_freq=steps,
        gradient_steps=learn["update_per_collect"],
        learning_starts=policy["random_collect_size"],
        buffer_size=policy["other"]["replay_buffer"]["replay_buffer_size"],
        target_update_interval=learn["target_update_freq"] * steps * envs.num_envs // learn["update_per_collect"],
        exploration_initial_eps=policy["other"]["eps"]["start"],
        exploration_final_eps=policy["other"]["eps"]["end"],
        **common,
    )


if __name__ == "__main__":
    watch = Stopwatch()
    library = importlib.import_module("sbx" if watch.job["library"] == "sbx" else "stable_baselines3")
    make_agent(library, watch.config).learn(10**9, callback=Timed(watch))
    watch.report()
