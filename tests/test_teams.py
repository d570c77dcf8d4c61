"""Multi-agent envs as streams, IPPO and MAPPO, and the tools on their runs."""

import json
import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pettingzoo
import pytest
import torch
from gymnasium import spaces
from mpe2 import simple_spread_v4

import rlpipe
from rlpipe import RunError, UsageError
from rlpipe.cli import main
from rlpipe.config import compile_config, load_config
from rlpipe.data import Batch
from rlpipe.data.batch import leaves, to_arrays
from rlpipe.envs import EnvDescription, SerialEnvManager
from rlpipe.envs.teams.description import AgentGroup, TeamDescription
from rlpipe.framework import current_task
from rlpipe.framework.middleware import StepCollector, gae_estimator
from rlpipe.model import Categorical, ObservationNormalizer
from rlpipe.policy import MAPPOPolicy
from rlpipe.utils import arrays
from tests.kit import run, same_weights
from tests.teams import Motley, Roles, Roster, Secret

SPREAD = "pettingzoo:mpe2.simple_spread_v4"


def settings(algo="mappo", overrides=None):
    env = {"collector_env_num": 2, "evaluator_env_num": 2, "n_evaluator_episode": 2}
    learn = {"batch_size": 16, "epoch_per_collect": 2}
    policy = {"type": algo, "model": {"encoder_hidden_size_list": [8]}, "collect": {"n_sample": 12}, "learn": learn}
    return load_config({"env": env, "policy": policy, "metrics": {"every_steps": 1}}, overrides)


def rollout(env, steps=5, algo="mappo", overrides=None):
    """The first of a single env, with the run."""
    seen, changes = [], {"env.collector_env_num": 1, "policy.collect.n_sample": steps, **(overrides or {})}
    done = rlpipe.train(
        settings(algo, changes), env=env, steps=steps, middleware=[lambda x: seen.append(x.trajectories)]
    )
    return seen[0], done


def last_weights(done):
    return rlpipe.load_policy(done, checkpoint="last").policy.weights()


def test_an_episodes_return_is_its_agents_mean_and_a_step_is_the_envs():
    steps, done = rollout(Roster, overrides={"env.info_keys": {"wage": "sum"}})
    (row,) = [each for each in done.metrics if "episode_return" in each]
    expected = {"episode_return": 6, "episode_return/agent_0": 4, "episode_return/agent_1": 8, "episode_info/wage": 6}
    assert {key: row[key] for key in expected} == pytest.approx(expected)
    assert (row["env_step"], row["episode_length"], steps.reward.shape) == (5, 5, (5, 2))
    assert (done.metrics[0]["eval_return"], done.metrics[0]["eval_return/agent_1"]) == pytest.approx((6, 8))


def test_an_agent_has_valid_rows_only_while_it_is_there():
    steps, done = rollout(partial(Roster, [(0, 5), (0, 2), (3, 5), (0, 0)], [1, 1, 1, 1]))
    assert steps.valid.T.tolist() == [[1] * 5, [1, 1, 0, 0, 0], [0, 0, 0, 1, 1], [0] * 5]
    assert np.argwhere(steps.terminated).tolist() == [[1, 1]]
    assert np.argwhere(steps.truncated & steps.valid).tolist() == [[4, 0], [4, 2]]
    assert steps.next_obs.group0[steps.valid].ravel().tolist() == (steps.obs.group0[steps.valid].ravel() + 1).tolist()
    assert len(set(steps.stream[0])) == 4
    assert done.summary["best_eval_return"] == pytest.approx((5 + 2 + 2) / 3)


def test_advantages_stop_where_an_agent_leaves():
    env = partial(Roster, [(0, 3), (0, 2)], [1, 1])
    changes = {"policy.collect": {"n_sample": 6, "discount_factor": 0.5, "gae_lambda": 1}, "policy.reward_norm": False}
    policy = MAPPOPolicy((cfg := compile_config(settings("mappo", {"env.env_id": env, **changes}))).policy)
    policy.state_value = lambda inputs: inputs.obs.group0[:, 0]
    (ctx,) = run(StepCollector(cfg, policy.collect_mode, SerialEnvManager([env])), gae_estimator(cfg, policy))
    assert ctx.train_data.advantage[:, 0].tolist() == [2.125, 1.25, 0.5] * 2
    assert ctx.train_data.advantage[:, 1][ctx.train_data.valid[:, 1]].tolist() == [1.5, 0] * 2


def test_absent_rows_move_no_loss_and_no_statistic():
    def spoil(ctx):
        steps = ctx.trajectories
        for column in (steps.reward, steps.log_prob, steps.obs.group0, steps.next_obs.group0):
            column[~steps.valid] = 1e3

    cfg, env = (
        settings("ippo", {"policy.model.normalize_obs": True}),
        partial(Roster, [(0, 5), (0, 2), (3, 5)], [1, 2, 3]),
    )
    plain, spoiled = (rlpipe.train(cfg, env=env, steps=48, middleware=each) for each in ([], [spoil]))
    assert same_weights(last_weights(plain), last_weights(spoiled))
    assert last_weights(plain)["networks.0.policy.features.own.0.count"].item() == 2 * (4 * 9 + 7)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"env.kwargs.shuffles": True},
        {"env.manager": {"type": "subprocess", "workers": 2}},
        {"policy.storage": "device"},
    ],
    ids=["order", "workers", "device"],
)
def test_mixed_agents_train_the_same_whatever_the_order_of_dicts_and_the_manager(changes, caplog):
    plain, other = (rlpipe.train(settings("mappo", x), env="pettingzoo:tests.teams", steps=36) for x in ({}, changes))
    assert same_weights(last_weights(plain), last_weights(other))
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize(("shares", "networks"), [(True, 1), (False, 2)])
def test_agents_that_see_the_same_learn_their_own_parts(shares, networks):
    changes = {"policy.model.share_networks": shares, "policy.learn.learning_rate": 0.02, "policy.collect.n_sample": 40}
    policy = rlpipe.load_policy(rlpipe.train(settings("ippo", changes), env=Roles, steps=800), checkpoint="last")
    found = policy.inspect(Roles().reset()[0])
    assert found["agent_0"]["probabilities"][0] > 0.9 < found["agent_1"]["probabilities"][1]
    assert len(policy.policy.model.networks) == networks


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("algo", "values"), [("mappo", [-1, 1]), ("ippo", [0, 0])])
def test_only_mappos_critic_learns_a_value_that_only_the_state_shows(algo, values):
    changes = {"policy.reward_norm": False, "policy.collect.n_sample": 64, "policy.learn.learning_rate": 0.01}
    done = rlpipe.train(settings(algo, {**changes, "policy.learn.lr_schedule": "linear"}), env=Secret, steps=1600)
    obs = Batch(agent=torch.eye(2), group0=torch.zeros(2, 1), state=torch.tensor([[-1.0], [1.0]]))
    learned = rlpipe.load_policy(done, checkpoint="last").policy.state_value(Batch(obs=obs))
    assert learned.tolist() == pytest.approx(values, abs=0.15)


def test_without_a_state_the_critic_sees_all_observations_and_ippo_reads_neither():
    steps = rollout(partial(Roster, [(0, 5), (3, 5)]))[0]
    state = steps.obs.state["0"]
    assert state[:, 0].tolist() == state[:, 1].tolist() == [[0, 0], [1, 0], [2, 0], [3, 3], [4, 4]]
    assert "state" not in rollout(Secret, algo="ippo")[0].obs


class Terse(Roster):
    """Like the envs of PettingZoo's tutorial, it says nothing to agents that have ended. Its agents are numbers."""

    def __init__(self):
        super().__init__()
        self.possible_agents = [7, 3]

    def reset(self, seed=None, options=None):
        self.count, self.agents = 0, [7, 3]
        return dict.fromkeys(self.agents, self.observe(0)), {}

    def step(self, actions):
        self.count += 1
        self.agents = self.agents * (self.count < 2)
        truncated = dict.fromkeys(actions, not self.agents)
        return {**dict.fromkeys(self.agents, self.observe(0)), "common": None}, actions, {}, truncated, {}


def test_an_agent_that_gets_no_final_observation_keeps_its_last():
    steps, done = rollout(Terse, steps=2)
    assert (steps.next_obs.group0[:, 0, 0].tolist(), steps.truncated[:, 0].tolist()) == ([1, 1], [False, True])
    assert rlpipe.load_policy(done).act({3: np.zeros(1)}).keys() == {3}


class Respawn(Roster):
    def step(self, actions):
        result = super().step(actions)
        result[2]["agent_1"] = self.count == 2
        return result


def test_an_agent_that_respawns_at_once_plays_on():
    assert rollout(Respawn)[0].valid[:, 1].tolist() == [1, 1, 0, 1, 1]


class HalfMasked(Roster):
    """Only `agent_1` has a mask. It joins late, and the infos of `reset` say so."""

    def __init__(self, spans=((0, 5), (2, 5))):
        super().__init__(spans)

    def reset(self, seed=None, options=None):
        return super().reset(seed)[0], self.each(self.possible_agents, self.info)

    def info(self, agent):
        return {"action_mask": np.array([0, 1])} if agent == "agent_1" else {}


def test_only_some_agents_need_a_mask():
    assert rollout(HalfMasked)[0].action_mask[3].tolist() == [[1, 1], [0, 1]]


def test_a_policy_does_not_act_for_an_agent_whose_mask_is_missing():
    policy, obs = rlpipe.load_policy(rollout(HalfMasked)[1]), np.zeros(1, np.float32)
    assert policy.act({"agent_0": obs}, {"agent_0": {}}).keys() == {"agent_0"}
    with pytest.raises(UsageError, match="agent_1 was trained with an action_mask"):
        policy.act({"agent_1": obs}, {"agent_1": {}})


class Pensions(Roster):
    """`agent_0` earns 1 in each of its two steps, and 10 in each of the four steps after it has left."""

    def __init__(self):
        super().__init__([(0, 2), (0, 6)], [1, 0])

    def step(self, actions):
        result = super().step(actions)
        result[1].setdefault("agent_0", 10)
        return result


def pension_rollouts(steps, count, storage="host", state=None):
    changes = {"env.env_id": Pensions, "policy.collect.n_sample": steps, "policy.storage": storage}
    cfg = compile_config(settings("mappo", changes))
    collector = StepCollector(cfg, MAPPOPolicy(cfg.policy).collect_mode, SerialEnvManager([Pensions]))
    saved = []
    if state:
        collector.on_start = lambda task: collector.load_state_dict(arrays.decode(state))
    contexts = run(
        collector, lambda ctx: saved.append(bytearray().join(arrays.encode(collector.state_dict()))), steps=count
    )
    return [to_arrays(ctx.trajectories) for ctx in contexts], saved[-1]


def last_steps(rollouts):
    """The observation, the state and the reward of each valid row in which `agent_0` terminated."""
    rows = [each[each.valid & each.terminated] for each in rollouts]
    return [(x.obs.group0[i, 0], *x.obs.state["0"][i], x.reward[i]) for x in rows for i in range(len(x))]


def test_a_reward_after_leaving_belongs_to_the_agents_last_step():
    assert pension_rollouts(6, 1)[0][0].reward[:, 0].tolist() == [1, 41, 0, 0, 0, 0]


@pytest.mark.parametrize("storage", ["host", "device"])
def test_a_last_step_waits_for_rewards_of_later_rollouts(storage):
    rollouts = pension_rollouts(2, 9, storage)[0]
    # The first is also delivered early, before the env has been seen to pay late.
    assert last_steps(rollouts) == [(1, 1, 1, 1)] + [(1, 1, 1, 41)] * 3
    assert rollouts[3].valid[:, 0].tolist() == [True, False] and rollouts[3].truncated[0, 0]


def test_a_waiting_step_is_in_a_snapshot():
    state = pension_rollouts(2, 5)[1]
    assert last_steps(pension_rollouts(2, 1, state=state)[0]) == [(1, 1, 1, 41)]


def test_a_rollout_holds_one_state_for_each_team():
    steps = rollout(partial(Roster, [(0, 5)] * 40, [1] * 40))[0]
    sent = b"".join(arrays.encode(steps.obs.select("state")))
    assert len(sent) < 5 * 40 * 40  # a quarter of 40 floats for each of 40 agents in 5 steps
    assert arrays.decode(sent).state["0"][:, 39].tolist() == [[step] * 40 for step in range(5)]


def test_an_attribute_named_state_is_not_the_global_state():
    steps = rollout(type("Stateful", (Roster,), {"state": {"round": 0}}))[0]
    assert len(list(leaves(steps.obs.state))) == 1


def test_mappo_trains_on_multiwalker_whose_state_raises_once_all_have_fallen():
    pytest.importorskip("Box2D")
    changes = {"env.collector_env_num": 1, "policy.collect.n_sample": 150, "policy.eval.evaluator.eval_freq": 0}
    seen = []
    rlpipe.train(
        settings("mappo", changes | {"policy.learn.batch_size": 450}),
        env="pettingzoo:sisl/multiwalker-v10",
        steps=150,
        middleware=[lambda ctx: seen.append(ctx.trajectories.terminated)],
    )
    assert seen[0].all(1).any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "manager"),
    [("pettingzoo:mpe/simple_spread-v4", "base"), ("pettingzoo:tests.test_teams:Roster-v0", "subprocess")],
)
def test_an_id_of_pettingzoos_registry_trains_resumes_and_is_evaluated(env, manager):
    pettingzoo.register("parallel", "Roster-v0", "tests.teams:Roster")
    changes = {"env.manager": {"type": manager, "workers": 1}, "policy.eval.evaluator.eval_freq": 0}
    try:
        done = rlpipe.train(settings("mappo", changes), env=env, steps=12)
        assert rlpipe.resume(done, steps=24).summary["env_step"] == 24
        assert "return/agent_0" in rlpipe.evaluate(done, episodes=1).info
    finally:
        del pettingzoo.parallel_registry["Roster-v0"]


def test_a_state_may_have_parts():
    parts = spaces.Dict(a=spaces.Box(0, 9, (2,)), b=spaces.Discrete(9))
    steps = rollout(changed(state_space=parts, state=lambda env: {"a": [1, env.count], "b": env.count}))[0]
    assert steps.obs.state.a[:, 0, 1].tolist() == steps.obs.state.b[:, 0].argmax(1).tolist() == [0, 1, 2, 3, 4]


def test_an_evaluation_that_is_cut_has_each_agents_return():
    done = rollout(Roster, overrides={"env.max_evaluator_steps": 2})[1]
    assert (done.metrics[0]["eval_return"], done.metrics[0]["eval_return/agent_1"]) == pytest.approx((2.4, 3.2))


class Network(torch.nn.Module):
    def __init__(self, squeezes=True):
        super().__init__()
        self.layers, self.squeezes = torch.nn.Sequential(ObservationNormalizer(1), torch.nn.Linear(1, 3)), squeezes

    def actor(self, obs):
        return Categorical(self.layers(obs.own)[:, 1:])

    def critic(self, obs):
        return self.layers(obs.own)[:, 0 if self.squeezes else slice(1)]


def team_of(*networks, **others):
    return torch.nn.ModuleDict({"networks": torch.nn.ModuleList(networks), **others})


def test_a_users_network_has_its_normalizer_updated():
    rlpipe.train(settings("ippo"), env=Roster, steps=10, model=team_of(network := Network()))
    assert network.layers[0].mean.item() == pytest.approx(10 / 6)


@pytest.mark.parametrize(
    ("model", "shares", "message"),
    [
        (team_of(Network(), trunk=torch.nn.Linear(1, 1)), True, "trunk.weight would not be trained"),
        (team_of(Network(squeezes=False)), True, "squeeze them"),
        (team_of(*[Network()] * 2), False, "2 different"),
    ],
)
def test_a_model_that_would_not_train_is_refused(model, shares, message):
    with pytest.raises(UsageError, match=message):
        rlpipe.train(settings("ippo", {"policy.model.share_networks": shares}), env=Roster, steps=10, model=model)


def test_a_curriculum_reaches_the_env_inside_pettingzoos_wrappers():
    def shorten(ctx):
        current_task().envs.set_attr("max_cycles", 8)

    done = rlpipe.train(settings(), env=simple_spread_v4.parallel_env, steps=48, middleware=[shorten])
    assert {row["episode_length"] for row in done.metrics if "episode_length" in row} == {8}


def test_a_description_keeps_the_channel_axis_of_its_state_on_its_way_from_a_worker():
    agents = AgentGroup(["a"], EnvDescription(None, spaces.Discrete(2), spaces.Discrete(2)))
    team = TeamDescription("boards", [agents], spaces.Box(0, 1, (6, 7, 17))).variant(None, "last", True)
    assert pickle.loads(pickle.dumps(team)).state_shape == (17, 6, 7)


def play(policy, env, **options):
    (observations, infos), steps = env.reset(seed=0), []
    while env.agents:
        observations = {agent: observations[agent] for agent in env.agents}
        steps.append((observations, infos, policy.act(observations, infos, **options)))
        observations, *_, infos = env.step(steps[-1][-1])
    return steps


def test_a_loaded_policy_takes_and_returns_dicts_of_the_agents_that_are_there(capsys):
    words = "train --algo mappo --env pettingzoo:tests.teams --steps 8 --out run --set policy.collect.n_sample=16"
    assert main(words.split()) == 0
    policy = rlpipe.load_policy("run", checkpoint="last", seed=0)
    assert len(play(policy, Motley(), sample=True)) == 6  # the env asserts that each action is legal
    observations, infos, actions = zip(*play(policy, Motley()), strict=True)
    np.testing.assert_allclose(
        [x["agent_3"] for x in policy.act_batch(observations, infos)], [x["agent_3"] for x in actions], 1e-5
    )
    for given, message in [
        ((np.zeros(1), {}), "by agent"),
        (({"me": 1}, {}), "not .'me'"),
        ((observations[0],), "infos"),
        ((observations[0], [1]), "infos by agent"),
    ]:
        with pytest.raises(UsageError, match=message):
            policy.act(*given)
    capsys.readouterr()
    assert main(["eval", "run", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["mean_return"] == pytest.approx(np.mean(list(result["info"].values())))
    assert main(["eval", "run", "--env", "CartPole-v1"]) == main(["eval", "run", "--env", SPREAD]) == 2
    assert rlpipe.check_env(Motley, seconds=0.2).errors == []


class Gatecrasher(Roster):
    def present(self):
        return super().present() + ["stranger"] * (self.count == 2)

    def info(self, agent):
        return {}


class Misshapen(Roster):
    def observe(self, agent):
        return np.zeros(3) if (agent, self.count) == ("agent_1", 2) else super().observe(agent)


class Broken(Roster):
    def observe(self, agent):
        return super().observe(agent) * (np.nan if (agent, self.count) == ("agent_1", 2) else 1)


def changed(**attributes):
    return type("Changed", (Roster,), attributes)


def with_step(index, value):
    return changed(step=lambda env, x: [value if i == index else y for i, y in enumerate(Roster.step(env, x))])


class Forgetful(HalfMasked):
    def info(self, agent):
        return super().info(agent) if self.count < 3 else {}


@pytest.mark.parametrize(
    ("algo", "env", "overrides", "message"),
    [
        ("mappo", simple_spread_v4.env, {}, "agents that act at once, but .* is turn-based"),
        ("mappo", "pettingzoo:mpe2.simple_spred_v4", {}, "Cannot import the env's module mpe2.simple_spred_v4"),
        ("mappo", "pettingzoo:json", {}, "has no parallel_env"),
        ("mappo", "pettingzoo:sisl/multiwalker-v2", {}, "Available version: v10"),
        ("mappo", "pettingzoo:sisl/walkers-v0", {}, "not found in registry.\n.*pettingzoo:module:sisl/walkers-v0"),
        ("mappo", "pettingzoo:classic/tictactoe-v3", {}, "turn-based"),
        ("mappo", "sisl/multiwalker-v10", {}, "write pettingzoo:sisl/multiwalker-v10"),
        ("ppo", SPREAD, {}, "ppo is for a single agent, but simple_spread_v4 .* use one of ippo, mappo"),
        ("ippo", "CartPole-v1", {}, "CartPole-v1 has one agent; use one of .*ppo"),
        ("mappo", SPREAD, {"env.manager.type": "vector"}, "set env.manager.type to base or subprocess"),
        ("mappo", Gatecrasher, {}, "'stranger', which is not among its possible_agents"),
        ("ippo", with_step(1, {"team": 1}), {}, "rewards of roster have the key 'team'"),
        ("ippo", with_step(2, {"__all__": False}), {}, "terminations of roster have the key '__all__'"),
        ("ippo", with_step(1, 1.0), {}, "rewards as a dict by agent"),
        ("ippo", changed(step=lambda env, x: Roster.step(env, x)[:4]), {}, "five dicts"),
        ("ippo", changed(reset=lambda env: None), {}, "needs a method reset"),
        ("ippo", changed(observation_space=spaces.Discrete(2)), {}, r"observation_space\(agent\)"),
        ("ippo", changed(observation_space=lambda *_: spaces.Discrete(5)), {}, "at step 5, returned for agent_0"),
        ("ippo", Forgetful, {}, "info of agent_1 in roster lacks action_mask"),
        ("mappo", changed(state=lambda env: [1 / len(env.agents)]), {}, r"state\(\) .* once no agent is left"),
        ("mappo", changed(state=lambda env: {"a": 1}), {}, "state_space"),
        ("mappo", Misshapen, {}, r"at step 2, returned for agent_1 an observation that has shape \(3,\)"),
        ("mappo", Broken, {}, "at step 2, returned for agent_1 an observation that is NaN"),
    ],
)
def test_what_cannot_work_is_refused_with_the_fix(algo, env, overrides, message):
    with pytest.raises((UsageError, RunError), match=message):
        rlpipe.train(settings(algo, overrides), env=env, steps=24)


@pytest.mark.slow
def test_an_export_has_inputs_and_outputs_for_each_agent():
    import onnxruntime

    policy = rlpipe.load_policy(rlpipe.train(settings(), env=Motley, steps=48), checkpoint="last")
    session = onnxruntime.InferenceSession(policy.export("policy.onnx"))
    observations, infos, actions = play(policy, Motley())[2]  # when all five are there
    inputs = {f"obs.agent_1.{key}": value for key, value in observations.pop("agent_1").items()}
    inputs |= {f"obs.{agent}": obs for agent, obs in observations.items()}
    inputs |= {f"action_mask.{agent}": info["action_mask"] for agent, info in infos.items() if info}
    outputs = session.run([f"action.{x}" for x in actions], {name: np.array([x] * 3) for name, x in inputs.items()})
    for output, action in zip(outputs, actions.values(), strict=True):
        np.testing.assert_allclose(output, [action] * 3, 1e-5)


@pytest.mark.slow
def test_collectors_a_sweep_and_a_video_work_on_the_particle_envs():
    cfg = settings("mappo", {"env.env_id": SPREAD, "env.kwargs": {"continuous_actions": True, "max_cycles": 6}})
    job = rlpipe.train(cfg, steps=120, collectors=2)
    assert job.summary["env_step"] == job.summary["transitions_consumed"] == 120
    assert {"episode_return/agent_2", "eval_return/agent_2"} <= {key for row in job.metrics for key in row}
    rlpipe.evaluate(job, episodes=1, video="film.gif")
    assert Path("film.gif").stat().st_size > 1000
    rlpipe.sweep(cfg, out="sweep", grid={"policy.type": ["ippo", "mappo"]}, steps=24, jobs=1)
    assert len(list(Path("sweep").rglob("last.safetensors"))) == 2
