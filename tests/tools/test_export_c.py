"""An exported C file builds without a warning, and acts as `load_policy` does."""

import re
import subprocess
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rlpipe
from rlpipe import UsageError
from rlpipe.cli import main
from rlpipe.policy.base import ALGORITHMS
from tests.framework import resuming
from tests.kit import settings
from tests.spaces import Generated
from tests.teams import Comings, Motley
from tests.tools.compiled import Compiled, cc, flat, needs_cc

pytestmark = needs_cc

VECTOR, TORQUE = spaces.Box(-1, 1, (3,)), spaces.Box(-2, 5, (2,))


class Spaces(Generated):
    def __init__(self, observations=VECTOR, actions=TORQUE):
        super().__init__()
        self.observation_space, self.action_space = observations, actions


class Masked(Spaces):
    def __init__(self):
        choices = spaces.MultiDiscrete([2, 3], start=[4, -1])
        super().__init__(spaces.Dict(x=VECTOR, action_mask=spaces.MultiBinary(5), cell=spaces.Discrete(3, start=1)))
        self.action_space = choices

    def reset(self, **options):
        obs, info = super().reset(**options)
        return self.legal(obs), info

    def step(self, action):
        obs, *rest = super().step(action)
        return self.legal(obs), *rest

    def legal(self, obs):
        obs["action_mask"][[self.np_random.integers(2), self.np_random.integers(2, 5)]] = 1
        return obs


class VectorTeam(Motley):
    OBSERVATIONS = (*Motley.OBSERVATIONS[:3], spaces.Box(0, 9, (3,), np.uint8), Motley.OBSERVATIONS[4])


def stirred(run, seed=0):
    """A run's policy with large random weights. A briefly trained one has much the same action everywhere."""
    policy, generator = rlpipe.load_policy(run, checkpoint="last"), torch.Generator().manual_seed(seed)
    for weight in policy.policy.model.parameters():
        weight.data.normal_(0, 1.5 / weight.shape[1] ** 0.5 if weight.ndim > 1 else 0.1, generator=generator)
    return policy


def trained(env, overrides=None, algo="ppo"):
    overrides = {"env.env_id": None, "policy.eval.evaluator.eval_freq": 0, **(overrides or {})}
    return stirred(rlpipe.train(settings(algo, overrides), env=env, steps=24))


def play_both(policy, env, compiled, steps=60):
    """Compare along episodes of random play, and return the number of distinct actions."""
    env.action_space.seed(0)
    seen, (obs, info), reward = set(), env.reset(seed=0), 0.0
    for _ in range(steps):
        action = policy.act(obs, info, reward=reward)
        rewards = [reward] if "reward" in compiled.arrays else []
        compiled.check(flat(obs) + flat(info.get("action_mask", ())) + rewards, action)
        seen.add(str(action))
        obs, reward, terminated, truncated, info = env.step(env.action_space.sample())
        if terminated or truncated:
            obs, info = env.reset()
            policy.reset()
            compiled.arrays.get("state", np.zeros(1)).fill(0)
    return len(seen)


SINGLE = (
    "dqn ppo ppg sac td3 impala bc discrete-cql cql iql td3bc c51 iqn pqn discrete-sac ddpg tqc r2d2 dagger gail own"
)
VARIANTS = "ppo-continuous dqn-priorities-quantiles dqn-masks dqn-stacked ppo-recurrent sac-recurrent bc-recurrent"


def test_every_bundled_algorithm_is_tried():
    tried = {ALGORITHMS.get(resuming.ALGORITHMS[name]["policy.type"]) for name in SINGLE.split()}
    bundled = {kind for kind in ALGORITHMS.values() if kind.__module__.startswith("rlpipe.")}
    assert bundled - tried == {ALGORITHMS["ippo"], ALGORITHMS["mappo"]}


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", [*SINGLE.split(), *VARIANTS.split()])
def test_an_algorithm_acts_the_same_in_c(name):
    cfg = resuming.config(resuming.ALGORITHMS[name], {"max_env_step": 64, "policy.eval.evaluator.eval_freq": 0})
    run = rlpipe.train(cfg)
    # Random weights may always take one discrete action, which proves little. Each draw must agree, until one varies.
    policies = (stirred(run, seed) for seed in range(10))
    assert any(play_both(policy, gymnasium.make(cfg.env.env_id), Compiled(policy)) > 1 for policy in policies)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("algo", ["ippo", "mappo"])
def test_a_team_has_arguments_for_each_agent(algo):
    sizes = {"policy.model.encoder_hidden_size_list": [8], "policy.collect.n_sample": 12}
    policy = stirred(rlpipe.train({"policy": {"type": algo}}, env=VectorTeam, steps=24, overrides=sizes))
    compiled, env, rng = Compiled(policy), VectorTeam(), np.random.default_rng(0)
    assert {"obs_agent_1_observation", "action_mask_agent_2", "action_agent_4"} < compiled.arrays.keys()
    for seed in range(20):
        env.reset(seed=seed)
        env.count = rng.integers(3)
        obs, infos = ({agent: get(agent) for agent in policy.env.agents} for get in (env.observe, env.info))
        obs["agent_1"] = dict(sorted(obs["agent_1"].items(), key=lambda x: list(env.OBSERVATIONS[1]).index(x[0])))
        inputs = [x for agent in obs for x in flat(obs[agent]) + flat(infos[agent])]
        compiled.check(inputs, policy.act(obs, infos))


NESTED = spaces.Dict(
    inner=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([[2, 3]], np.uint16)]),
    x=spaces.Box(-9, 9, (), np.float64),
    y=spaces.Tuple([spaces.Box(0, 9, (2, 3), np.uint8), spaces.Box(0, 9, (2,), np.float16), spaces.MultiBinary(2)]),
)
HYBRID = spaces.Tuple(
    [
        spaces.Box(0, 500, (2,), np.int32),
        spaces.MultiBinary(3),
        spaces.Discrete(4, start=2**40 + 1),
        spaces.Box(-1, 1, (2,), np.float16),
    ]
)
RECURRENT = {"policy.learn.sequence_length": 4}
CASES = {
    "nested": (lambda: Spaces(NESTED, HYBRID), {}),
    "nested, stacked": (lambda: Spaces(NESTED), {"env.frame_stack": 3}),
    "masked, gru": (Masked, {**RECURRENT, "policy.model.rnn": "gru"}),
    "stacked, lstm": (Spaces, {**RECURRENT, "policy.model.rnn": "lstm", "env.frame_stack": 2}),
    "gru, shared": (Spaces, {**RECURRENT, "policy.model.rnn": "gru", "policy.model.share_encoder": True}),
    "large units": (lambda: Spaces(spaces.Box(-1e12, 1e12, (3,))), {}),
    "small units": (lambda: Spaces(spaces.Box(-1e-12, 1e-12, (3,))), {}),
    "float32 with an offset": (lambda: Spaces(spaces.Box(1e6, 1e6 + 0.5, (3,))), {}),
    "float64 with an offset": (lambda: Spaces(spaces.Box(1e6, 1e6 + 0.5, (3,), np.float64)), {"env.frame_stack": 2}),
    "integers with an offset": (lambda: Spaces(spaces.Box(2**40, 2**40 + 2**20, (3,), np.int64)), {}),
    "an action with an offset": (lambda: Spaces(VECTOR, spaces.Box(1e7, 1e7 + 1, (), np.float64)), {}),
}


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("env", "overrides"), CASES.values(), ids=CASES)
def test_spaces_and_states_act_the_same_in_c(env, overrides):
    policy = trained(env, overrides)
    assert play_both(policy, env(), Compiled(policy, "-O2")) > 3


def test_a_fault_gives_a_status_and_changes_nothing():
    compiled = Compiled(trained(Masked, {**RECURRENT, "policy.model.rnn": "gru"}))
    good = {"x": [0.1, 0.2, 0.3], "action_mask": [0, 1, 0, 0, 1], "cell": 3}

    def status(**changes):
        return compiled(*({**good, **changes}[key] for key in Masked().observation_space))

    assert status() == 0 and compiled.arrays["action"].tolist() == [5, 1]
    state = compiled.arrays["state"].copy()
    compiled.arrays["action"][:] = 77
    assert [status(x=[0, 0, bad]) for bad in (np.nan, np.inf, -np.inf)] == [1] * 3
    assert [status(cell=bad) for bad in (0, 4, -(2**63), 2**32 + 1)] == [1] * 4
    assert [status(action_mask=bad) for bad in ([0, 0, 1, 1, 1], [1, 1, 0, 0, 0])] == [2, 2]
    assert state.any() and (compiled.arrays["state"] == state).all()
    compiled.arrays["state"][0] = np.nan
    assert status() == 3 and compiled.arrays["action"].tolist() == [77, 77]
    assert (compiled.arrays["state"][1:] == state[1:]).all()


@pytest.mark.parametrize("actions", [TORQUE, spaces.Box(0, 500, (2,), np.int32)], ids=["floats", "integers"])
def test_an_action_is_never_nan(actions):
    policy = trained(lambda: Spaces(VECTOR, actions))
    policy.policy.model.actor_head[0].weight.data[1, 0] = np.nan
    compiled = Compiled(policy)
    assert compiled([0, 0, 0]) == 3 and not compiled.arrays["action"].any()


@pytest.mark.parametrize("level", ["-O0", "-O2"])
def test_the_file_takes_the_memory_that_its_comment_says(level):
    overrides = {**RECURRENT, "policy.model.rnn": "gru", "policy.model.encoder_hidden_size_list": [32] * 4}
    path = trained(Spaces, overrides).export("policy.c")
    cc(level, "-c", "-fstack-usage", "-fno-stack-protector", path)
    figures = re.search(r"Stack: (\S+) bytes for buffers, up to about (\d+).*\n.*Constants: (\S+) ", path.read_text())
    buffers, others, constants = (int(each.replace(",", "")) for each in figures.groups())
    assert buffers <= int(Path("policy.su").read_text().split()[1]) <= buffers + others
    assert buffers <= 4 * (32 + 2 * 3 * 32) + 2 * 8  # the GRU's input and its two sets of gates, and actions as doubles
    actor = 2 * 3 + (3 + 1) * 32 + 3 * (32 + 1) * 32 + 2 * 3 * (32 + 1) * 32 + (32 + 1) * 2
    assert constants == 4 * actor  # with its normaliser; the critic and its GRU are left out
    symbols = subprocess.run(["nm", "policy.o"], capture_output=True, text=True, check=True).stdout
    kinds = [line.split()[-2:] for line in symbols.splitlines()]
    assert [name for kind, name in kinds if kind not in "rU"] == ["policy_act"]
    assert {name for kind, name in kinds if kind == "U"} <= {"expf", "tanhf"}


@pytest.mark.parametrize("is_included", [True, False])
def test_two_policies_make_one_program(is_included):
    runs = [rlpipe.train(settings("ppo", {"env.env_id": None, "seed": x}), env=Spaces, steps=8) for x in (0, 1)]
    assert main(["export", str(runs[0].path), "new folder/left-arm.c"]) == 0
    paths = [Path("new folder/left-arm.c"), rlpipe.export(runs[1], "2.c")]
    declarations = "int left_arm_act(const float *, float *);\nint policy_2_act(const float *, float *);\n"
    Path("main.c").write_text(
        ("".join(f'#include "{path}"\n' for path in paths) if is_included else declarations)
        + "#include <stdio.h>\n"
        + "int main(void) {\n"
        + "    float obs[3] = {0.5f, -0.25f, 1}, a[2], b[2];\n"
        + "    if (left_arm_act(obs, a) || policy_2_act(obs, b)) return 1;\n"
        + '    printf("%.9g %.9g", (double)a[1], (double)b[1]);\n'
        + "}\n"
    )
    cc("main.c", *([] if is_included else paths), "-lm")
    printed = subprocess.run(["./a.out"], capture_output=True, check=True).stdout.split()
    expected = [rlpipe.load_policy(run).act([0.5, -0.25, 1])[1] for run in runs]
    assert list(map(float, printed)) == pytest.approx(expected, abs=1e-5) and abs(expected[0] - expected[1]) > 1e-4


def test_a_users_text_stays_harmless_and_holds_no_path_or_secret():
    keys = ["*/ #error", "a\\\n", "??/", "a.b", "a-b", "", "角度", "$x {0}", f"{Path.cwd()}/data", "ftp://me:hunter2@x"]
    observations = spaces.Dict([(key, spaces.Box(-1, 1, (1,))) for key in keys])
    policy = trained(lambda: Spaces(observations))
    policy.env.env_id = f"*/ /* {Path.cwd()}/envs.py:Arm?token=hunter2 \\"
    compiled = Compiled(policy)
    assert play_both(policy, Spaces(observations), compiled) > 3
    assert compiled.text.count("*/") == compiled.text.count("/*") == 1
    assert not any(text in compiled.text for text in (Path.cwd().name, "hunter2", rlpipe.__path__[0], "\\", "??"))


def test_an_image_is_refused_by_name():
    observations = spaces.Dict(camera=spaces.Box(0, 255, (6, 6, 3), np.uint8), speed=VECTOR)
    run = rlpipe.train(settings("ppo", {"env.env_id": None}), env=lambda: Spaces(observations), steps=8)
    with pytest.raises(UsageError, match=r"obs\.camera is an image of shape \(6, 6, 3\)\. Export it to ONNX"):
        rlpipe.export(run, "new/policy.c")
    assert not Path("new").exists()


def test_an_agent_with_a_memory_that_joins_late_acts_the_same_in_c():
    sizes = {
        "policy.model": {"encoder_hidden_size_list": [8], "rnn": "gru", "rnn_size": 4},
        "policy.collect.n_sample": 16,
    }
    policy = stirred(rlpipe.train({"policy": {"type": "mappo"}}, env=Comings, steps=16, overrides=sizes))
    compiled, env, state = Compiled(policy), Comings(), policy.new_state()
    obs = env.reset(seed=0)[0]
    while env.agents:
        actions = policy.act({agent: obs[agent] for agent in env.agents}, state=state)
        present = [agent in env.agents for agent in env.possible_agents]
        assert compiled(*(obs[x] if x in env.agents else [0] for x in env.possible_agents), present) == 0
        np.testing.assert_allclose(compiled.arrays["state"], state, atol=1e-5)
        obs = env.step(actions)[0]
    assert state.any()
