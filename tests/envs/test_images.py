import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import rlpipe
from rlpipe import UsageError
from rlpipe.data.batch import leaves
from rlpipe.envs.factory import make_env
from rlpipe.tools.export.graph import Graph
from tests.kit import settings
from tests.toys import Counter

FLOATS, DEPTH = spaces.Box(0, 255, (8, 8, 3), np.float32), spaces.Box(0, 65535, (1, 8, 8), np.uint16)
SPACES = {
    "floats": FLOATS,
    "depth": DEPTH,
    "grey": spaces.Box(0, 65535, (8, 8), np.uint16),
    "nested": spaces.Dict(cameras=spaces.Tuple([DEPTH, FLOATS]), speed=spaces.Box(0, 500, (2,))),
    "pixels": spaces.Box(0, 255, (8, 8, 3), np.uint8),
    "board": spaces.Box(0, 12, (8, 8, 3), np.int8),
    "unbounded": spaces.Box(-np.inf, np.inf, (8, 8, 3)),
}
SCALE = "rlpipe.envs:ScaleImages"


def fifth(space):
    """The observation at a fifth of each upper bound."""
    if isinstance(space, spaces.Dict):
        return {key: fifth(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(fifth, space))
    return (np.minimum(space.high.astype(float), 65535) / 5).astype(space.dtype)


class Camera(Counter):
    def __init__(self, kind):
        super().__init__()
        self.observation_space = SPACES[kind]

    def observe(self):
        return fifth(self.observation_space)


gymnasium.register("Camera-v0", Camera)


def train(kind, wrappers=(), normalize_obs=False):
    overrides = {"env.env_id": "Camera-v0", "env.kwargs.kind": kind, "env.wrappers": list(wrappers)}
    overrides |= {"policy.model.encoder_hidden_size_list": [2, 2, 2, 8], "policy.eval.evaluator.eval_freq": 0}
    return rlpipe.train(settings("dqn", overrides | {"policy.model.normalize_obs": normalize_obs}), steps=8)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("kind", ["floats", "depth", "grey", "nested"])
def test_an_unscaled_image_gets_one_warning_whose_fix_works(kind, caplog):
    train(kind, normalize_obs="auto")
    assert SCALE not in caplog.text
    train(kind)
    train(kind, [SCALE])
    assert caplog.text.count(f"add {SCALE} to env.wrappers") == 1
    env = make_env({"env_id": "Camera-v0", "kwargs": {"kind": kind}, "wrappers": [SCALE]})
    obs = env.reset(seed=0)[0]
    assert obs in env.observation_space
    for image in obs["cameras"] if kind == "nested" else [obs]:
        np.testing.assert_allclose(image, 0.2, rtol=1e-6)
    assert kind != "nested" or obs["speed"].tolist() == [100, 100]


@pytest.mark.parametrize("kind", ["pixels", "board", "unbounded"])
def test_other_images_are_left_alone(kind, caplog):
    train(kind)
    assert "unscaled" not in caplog.text
    with pytest.raises(UsageError, match="has no image to scale"):
        train(kind, [SCALE])


@pytest.mark.parametrize("kind", ["floats", "nested"])
def test_a_loaded_policy_scales_images_as_training_did(kind):
    policy, seen = rlpipe.load_policy(train(kind, [SCALE])), []
    policy.policy.model.register_forward_pre_hook(lambda _, inputs: seen.extend(leaves(inputs[0])))
    scaled = make_env({"env_id": "Camera-v0", "kwargs": {"kind": kind}, "wrappers": [SCALE]}).reset()[0]
    with pytest.raises(UsageError, match="applies ScaleImages by itself"):
        policy.act(scaled)
    policy.inspect(fifth(SPACES[kind]))
    images = [part for _, part in seen if part.ndim == 4]
    assert images and all(np.allclose(image, 0.2) for image in images)


def test_an_exported_policy_scales_images():
    policy = rlpipe.load_policy(train("depth", [SCALE]))
    session = onnxruntime.InferenceSession(policy.export("policy.onnx"))
    assert session.get_inputs()[0].type == "tensor(uint16)"
    images = np.random.default_rng(0).integers(65536, size=(20, 1, 8, 8), dtype=np.uint16)
    assert session.run(None, {"obs": images})[0].tolist() == policy.act_batch(list(images))
    graph = Graph(policy.policy, policy.env)
    graph.model.register_forward_pre_hook(lambda _, inputs: np.testing.assert_allclose(inputs[0], images / 65535, 1e-6))
    graph([torch.from_numpy(images)])
