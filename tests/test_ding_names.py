"""The names that DI-engine's scripts use, each at its job."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import rlpipe
from rlpipe import UsageError
from rlpipe.config import compile_config
from rlpipe.data import DequeBuffer
from rlpipe.data.buffer.middleware import PriorityExperienceReplay
from rlpipe.envs import (
    BaseEnvManagerV2,
    DingEnvWrapper,
    EnvSupervisor,
    EvalEpisodeReturnWrapper,
    SerialEnvManager,
    SubprocessEnvManager,
)
from rlpipe.framework import Task
from rlpipe.framework import middleware as mw
from rlpipe.framework.supervisor import ChildType
from rlpipe.model import C51DQN, DRQN, IQN, QRDQN, VAC
from rlpipe.model.template.qac import ContinuousQAC
from rlpipe.policy import C51Policy, DDPGPolicy, IQNPolicy, PPOPolicy, QRDQNPolicy, R2D2Policy, SACPolicy
from tests.kit import build, counters, run
from tests.toys import Counter

QUICK = {"collect": {"n_sample": 8}, "learn": {"batch_size": 8}, "random_collect_size": 0, "nstep": 2}


def compiled(kind, **policy):
    return compile_config({"exp_name": "mine", "policy": policy}, create_cfg={"policy": {"type": kind}})


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("kind", "model", "policy", "options"),
    [
        ("qrdqn", QRDQN, QRDQNPolicy, {"num_quantiles": 4}),
        ("c51", C51DQN, C51Policy, {"v_min": 0, "v_max": 5, "n_atom": 6}),
        ("iqn", IQN, IQNPolicy, {"num_quantiles": 4}),
        ("r2d2", DRQN, R2D2Policy, {"encoder_hidden_size_list": [4]}),
        ("sac", ContinuousQAC, SACPolicy, {"twin_critic": True, "action_space": "reparameterization"}),
        ("ddpg", ContinuousQAC, DDPGPolicy, {"twin_critic": False, "action_space": "regression"}),
    ],
)
def test_a_script_trains_and_its_run_loads(kind, model, policy, options, caplog):
    env_id, shapes = ("Pendulum-v1", (3, 1)) if model is ContinuousQAC else ("CartPole-v1", (4, 2))
    short = {"burnin_step": 1, "learn_unroll_len": 2} if kind == "r2d2" else {}
    cfg = compiled(kind, **QUICK, **short, model={"obs_shape": shapes[0], "action_shape": shapes[1], **options})
    policy, buffer = policy(cfg.policy, model=model(**cfg.policy.model)), DequeBuffer(size=99)

    def envs():
        return BaseEnvManagerV2(env_fn=[lambda: DingEnvWrapper(gymnasium.make(env_id))] * 2, cfg=cfg.env.manager)

    with Task().start() as task:
        task.use(mw.interaction_evaluator(cfg, policy.eval_mode, envs())).use(mw.eps_greedy_handler(cfg))
        task.use(mw.StepCollector(cfg, policy.collect_mode, envs())).use(mw.nstep_reward_enhancer(cfg))
        task.use(mw.data_pusher(cfg, buffer, group_by_env=True)).use(
            mw.OffPolicyLearner(cfg, policy.learn_mode, buffer)
        )
        task.use(mw.CkptSaver(policy, cfg.exp_name)).use(mw.final_ctx_saver(cfg.exp_name))
        task.use(mw.termination_checker(max_env_step=16)).run()
    result, last = json.loads(Path("mine/result.json").read_text()), rlpipe.run.Run(Path("mine")).metrics
    evaluation = [row for row in last if "eval_return" in row][-1]
    assert (result["env_step"], result["total_step"]) == (16, 2)
    assert (result["last_eval_iter"], result["eval_value"]) == (result["train_iter"], evaluation["eval_return"])
    assert len(rlpipe.evaluate("mine", episodes=1).returns) == 1
    assert not [record for record in caplog.records if "does not use" in record.message]


def test_the_quantile_names_have_quantiles_by_default():
    assert QRDQN(4, 2)(torch.zeros(1, 4)).shape == (1, 2, 32)
    assert QRDQNPolicy({"model": {"obs_shape": 4, "action_shape": 2}}).model.settings.num_quantiles == 32


def test_the_n_step_enhancer_refuses_a_pipeline_that_would_give_single_steps():
    cfg, policy = build("dqn", {"policy.nstep": 3})
    with pytest.raises(UsageError, match="n-step returns come from the replay buffer"):
        run(mw.eps_greedy_handler(cfg), mw.StepCollector(cfg, policy, counters(3)), mw.nstep_reward_enhancer(cfg))


@pytest.mark.parametrize(("weighs", "weights"), [(True, {1, 0.25}), (False, {1})])
def test_priorities_weigh_the_loss_only_if_asked(weighs, weights):
    (cfg, policy), buffer = build("ppo"), DequeBuffer(8)
    buffer.use(priorities := PriorityExperienceReplay(buffer, weighs, 0.5, 1))
    run(mw.StepCollector(cfg, policy, counters(3)), mw.data_pusher(cfg, buffer))
    priorities.set_priorities(np.arange(8), np.array([1.0] * 6 + [16.0] * 2))
    assert set(buffer.sample(8).weight) == weights


def test_a_supervisor_is_the_manager_that_its_type_names():
    settings = compiled("dqn").env.manager | {"step_timeout": 7}
    assert type(EnvSupervisor(type_=ChildType.THREAD, env_fn=[Counter], **settings)) is SerialEnvManager
    workers = EnvSupervisor(type_=ChildType.PROCESS, env_fn=[Counter], **settings)
    assert (type(workers), workers.settings.step_timeout) == (SubprocessEnvManager, 7)


def test_the_wrapper_reports_each_episodes_own_return():
    env = DingEnvWrapper(Counter(2), cfg={"env_wrapper": [EvalEpisodeReturnWrapper]})
    infos = [env.reset() and [env.step(0)[4] for _ in range(2)] for _ in range(2)]
    assert infos == [[{}, {"eval_episode_return": 2}]] * 2
    with pytest.raises(UsageError, match="list of functions"):
        DingEnvWrapper(Counter(), cfg={"env_wrapper": "mujoco_default"})


class Nested(Counter):
    observation_space = spaces.Dict(b=spaces.Box(0, 255, (6, 6, 3), np.uint8), a=spaces.Dict(x=spaces.Box(0, 9, (1,))))

    def observe(self):
        return {"a": {"x": super().observe()}, "b": np.broadcast_to(np.uint8([0, 51, 255]), (6, 6, 3))}


class Reader(nn.Linear):
    def forward(self, obs):
        self.seen = obs["a"]["x"].shape, obs["b"][0, 0, 0].tolist()
        return super().forward(obs["a"]["x"][:, None] + obs["b"][:, 0, 0])


@pytest.mark.parametrize("has_encoder", [True, False])
def test_a_nested_obs_shape_describes_the_parts_as_the_env_and_the_users_encoder_have_them(has_encoder):
    def collect(shape):
        cfg = compiled("ppo", model={"obs_shape": shape, "action_shape": 2}, collect={"n_sample": 2})
        policy = PPOPolicy(cfg.policy, VAC(encoder=encoder, **cfg.policy.model))
        return run(mw.StepCollector(cfg, policy, SerialEnvManager([Nested] * 2)))[0].trajectories

    encoder = Reader(3, 5) if has_encoder else None
    assert collect({"b": (6, 6, 3), "a": {"x": ()}}).value.shape == (1, 2)
    assert not has_encoder or encoder.seen == ((2,), pytest.approx([0, 0.2, 1]))
    with pytest.raises(UsageError, match=r"obs_shape is .* needs \[\[1\], \[3, 6, 6\]\]"):
        collect({"b": (7, 7, 3), "a": {"x": ()}})
