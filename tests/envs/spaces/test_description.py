import json

import numpy as np
import pytest
from gymnasium import spaces

from rlpipe.envs.spaces.description import EnvDescription


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=-1),
        spaces.Box(np.float32([[-np.inf, 0.1], [1, 2]]), np.float32([[0, np.inf], [3, 4]])),
        spaces.Box(-np.inf, np.inf, (2,), np.float64),
        spaces.Box(-np.inf, np.inf, (2,), np.int64),
        spaces.Box(0, 255, (84, 84, 3), np.uint8),
        spaces.Box(0, 1, (2,), bool),
        spaces.Box(0, 1, ()),
    ],
)
def test_a_description_survives_strict_json_and_stays_small(space):
    description = EnvDescription("Toy-v0", space, space)
    text = json.dumps(description.to_json(), allow_nan=False)
    assert EnvDescription.from_json(json.loads(text)) == description
    assert len(text) < 500
