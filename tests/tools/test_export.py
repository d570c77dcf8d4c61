"""The exported graph acts as `load_policy` does."""

import gymnasium
import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium import spaces

import rlpipe
from rlpipe import UsageError
from rlpipe.cli import main
from tests.kit import settings
from tests.spaces import Generated
from tests.toys import Board

pytestmark = pytest.mark.slow

NORMALISED = {"policy.model.normalize_obs": True, "policy.learn.learning_rate": 0.02}


class Pictures(Generated):
    def __init__(self):
        super().__init__()
        self.observation_space, self.action_space = spaces.Box(0, 255, (40, 36, 3), np.uint8), spaces.Box(-2, 5, (2,))


class Everything(Generated):
    def __init__(self):
        super().__init__()
        inner = [spaces.Discrete(3, start=-1), spaces.MultiDiscrete([[2, 3]]), spaces.Box(0, 1, (2, 4, 4), np.uint8)]
        self.observation_space = spaces.Dict(inner=spaces.Tuple(inner), x=spaces.Box(-9, 9, (), np.float64))
        actions = [spaces.Box(0, 500, (2,), np.int32), spaces.MultiBinary(3), spaces.Discrete(4, start=7)]
        self.action_space = spaces.Tuple(actions)


class FarFromZero(Generated):
    """Observations that vary by a few float32 steps around a million, and float64 actions with the given bounds."""

    def __init__(self, low, high):
        super().__init__()
        self.observation_space = spaces.Box(1e6, 1e6 + 0.5, (3,), np.float64)
        self.action_space = spaces.Box(low, high, (8,), np.float64)


gymnasium.register("FarObservations-v0", FarFromZero, kwargs={"low": -0.1, "high": 0.3}, disable_env_checker=True)
gymnasium.register("FarActions-v0", FarFromZero, kwargs={"low": 1e7, "high": 1e7 + 1}, disable_env_checker=True)
gymnasium.register("Pictures-v0", Pictures, disable_env_checker=True)
gymnasium.register("Everything-v0", Everything, disable_env_checker=True)
gymnasium.register("TwoBits-v0", Board, kwargs={"shape": [2]}, max_episode_steps=10)

# A policy with one action for every observation would prove little, so DQN learns its task and PPO barely moves.
LEARNS = {"policy.random_collect_size": 16, "policy.learn.update_per_collect": 10, "policy.discount_factor": 0.0}
CASES = {
    "discrete": ("dqn", "TwoBits-v0", {**NORMALISED, **LEARNS, "policy.model.num_quantiles": 3}),
    "continuous": ("sac", "Pendulum-v1", {**NORMALISED, "policy.random_collect_size": 0}),
    "image": ("ppo", "Pictures-v0", {"policy.model.encoder_hidden_size_list": [4, 4, 4, 8]}),
    "masked, recurrent": ("ppo", "Taxi-v4", {"policy.model.rnn": "lstm", "policy.learn.sequence_length": 4}),
    "the previous step": (
        "sac",
        "Pendulum-v1",
        {
            "policy.model.rnn": "tests.cells:FastWeights",
            "policy.model.rnn_inputs": ["action", "reward"],
            "policy.random_collect_size": 0,
        },
    ),
    "nested": ("ppo", "Everything-v0", {**NORMALISED, "policy.learn.learning_rate": 1e-4}),
    "observations with an offset": ("ppo", "FarObservations-v0", {**NORMALISED, "policy.learn.learning_rate": 0.2}),
    "actions with an offset": ("ppo", "FarActions-v0", NORMALISED),
}


def computes_in_float64(path):
    """Whether any constant or value of the graph is float64, apart from its inputs and outputs."""
    onnx.checker.check_model(path, full_check=True)
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    types = [each.data_type for each in graph.initializer] + [x.type.tensor_type.elem_type for x in graph.value_info]
    return onnx.TensorProto.DOUBLE in types


def flat(value, name):
    if isinstance(value, dict | tuple):
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        return {path: leaf for key, part in parts for path, leaf in flat(part, f"{name}.{key}").items()}
    return {name: np.asarray(value)}


@pytest.mark.parametrize(("algo", "env_id", "overrides"), CASES.values(), ids=CASES)
def test_onnxruntime_gives_the_same_actions(algo, env_id, overrides):
    run = rlpipe.train(
        settings(algo, {"env.env_id": env_id, "policy.eval.evaluator.eval_freq": 0, **overrides}), steps=80
    )
    assert main(["export", str(run.path), "new folder/policy.onnx"]) == 0
    assert computes_in_float64("new folder/policy.onnx") == (env_id == "FarActions-v0")
    session = onnxruntime.InferenceSession("new folder/policy.onnx")
    policy, env = rlpipe.load_policy(run.path), gymnasium.make(env_id)
    memory = {
        each.name: np.zeros((1, each.shape[1]), np.float32) for each in session.get_inputs() if each.name == "state"
    }
    obs, info = env.reset(seed=0)
    env.action_space.seed(0)
    seen, reward = set(), 0.0
    for _ in range(40):
        feed = {name: np.stack([leaf] * 3) for name, leaf in flat(obs, "obs").items()}
        feed |= {"action_mask": np.stack([info["action_mask"] != 0] * 3)} if "action_mask" in info else {}
        feed |= {name: state[:1].repeat(3, 0) for name, state in memory.items()}
        if "reward" in [each.name for each in session.get_inputs()]:
            feed["reward"] = np.full(3, reward, np.float32)
        outputs = dict(zip([each.name for each in session.get_outputs()], session.run(None, feed), strict=True))
        memory = {"state": outputs.pop("next_state")} if memory else {}
        expected = flat(policy.act(obs, info, reward=reward), "action")
        assert outputs.keys() == expected.keys()
        for name, action in expected.items():
            np.testing.assert_allclose(outputs[name][2], action, atol=1e-5, rtol=0, strict=True)
        if "action" in outputs:
            assert env.action_space.contains(outputs["action"][2])
        seen.add(str(expected))
        obs, reward, terminated, truncated, info = env.step(env.action_space.sample())
        if terminated or truncated:
            obs, info = env.reset()
    assert len(seen) > 1


def test_another_file_is_not_overwritten():
    run = rlpipe.train(settings(), steps=8)
    with pytest.raises(UsageError, match=r"must end in \.onnx or \.c"):
        rlpipe.load_policy(run.path).export(run.weights_path("last"))


def test_parts_that_would_have_one_name_are_refused():
    def env():
        made, part = Generated(), spaces.Box(0, 1, (2,))
        made.observation_space = spaces.Dict({"a.b": part, "a": spaces.Dict(b=part)})
        return made

    run = rlpipe.train(settings("ppo", {"env.env_id": None}), env=env, steps=8)
    with pytest.raises(UsageError, match=r"both be named obs\.a\.b"):
        rlpipe.export(run, "policy.onnx")


def test_an_export_holds_no_path_of_this_machine():
    run = rlpipe.train("cartpole_ppo", steps=8, overrides={"policy.tape": False, "policy.collect.n_sample": 64})
    graph = rlpipe.load_policy(run).export("policy.onnx").read_bytes()
    assert rlpipe.__path__[0].encode() not in graph and b"site-packages" not in graph
