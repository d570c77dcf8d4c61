import copy

import numpy as np
import pytest

from rlpipe.data import Batch


@pytest.fixture
def batch():
    return Batch(reward=np.arange(6).reshape(3, 2), obs={"x": np.arange(12).reshape(3, 2, 2)})


def test_a_name_selects_a_field_and_any_other_index_selects_from_all(batch):
    assert batch.reward is batch["reward"]
    assert len(batch) == 3
    assert batch[:, 1].reward.tolist() == [1, 3, 5]
    assert batch[batch.reward == 3].obs.x.tolist() == [[6, 7]]


def test_flatten_keeps_fields_aligned(batch):
    assert batch.flatten().reward.tolist() == [0, 1, 2, 3, 4, 5]
    assert batch.flatten().obs.x[:, 0].tolist() == [0, 2, 4, 6, 8, 10]


def test_batches_join_along_steps_or_envs(batch):
    assert Batch.stack([batch[2], batch[0]]).reward.tolist() == [[4, 5], [0, 1]]
    assert Batch.concatenate([batch[:1], batch[2:]], axis=1).reward.tolist() == [[0, 1, 4, 5]]
    with pytest.raises(ValueError, match="different fields"):
        Batch.concatenate([batch, batch.select("reward")])


def test_a_copy_has_fields_of_its_own(batch):
    copy.deepcopy(batch).reward[:] = 0
    Batch(batch).bonus = 1
    assert batch.reward.sum() == 15
    assert "bonus" not in batch


def test_misuse_is_explained(batch):
    with pytest.raises(TypeError, match="columns"):
        list(batch)
    with pytest.raises(TypeError, match="by field"):
        batch[0] = 1
    with pytest.raises(AttributeError, match="it has reward, obs"):
        _ = batch.done
