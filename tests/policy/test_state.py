"""A policy's state is found, not listed."""

import shutil
import threading
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import rlpipe
from rlpipe import UsageError
from rlpipe.policy import DQNPolicy
from rlpipe.utils import arrays
from tests.framework.resuming import DQN, config, crashed, outcome
from tests.kit import settings


class Hoarder(DQNPolicy):
    def build(self):
        super().build()
        self.nested = {"layers": [nn.Linear(1, 1)], "scale": 1.0}
        self.multiplier = nn.Parameter(torch.zeros(()))
        self.optimizers = (torch.optim.Adam([self.multiplier]),)
        self.rng, self.generator = np.random.default_rng(), torch.Generator()
        self.recent, self.count, self.from_settings = deque(maxlen=2), 0, self.settings.discount_factor


def test_parts_tensors_generators_and_changed_numbers_come_back():
    saved, resumed = (Hoarder({"discount_factor": gamma}, nn.Linear(1, 2)) for gamma in (0.5, 0.9))
    saved.state_dict()
    saved.multiplier.grad = torch.ones(())
    saved.optimizers[0].step()
    saved.generator.manual_seed(5)
    saved.recent.append(torch.ones(2))
    saved.count, saved.nested["scale"], saved.later = 3, 0.5, "new"
    parameter = resumed.multiplier
    resumed.load_state_dict(arrays.decode(bytearray(b"".join(arrays.encode(saved.state_dict())))))

    assert resumed.multiplier is parameter and parameter == saved.multiplier != 0
    assert resumed.optimizers[0].state[parameter]["step"] == 1
    assert resumed.nested["layers"][0].weight == saved.nested["layers"][0].weight
    assert (resumed.count, resumed.nested["scale"], resumed.later, resumed.from_settings) == (3, 0.5, "new", 0.9)
    assert (resumed.recent[0].tolist(), resumed.recent.maxlen) == ([1, 1], 2)
    assert (resumed.rng.random(), resumed.generator.initial_seed()) == (saved.rng.random(), 5)


def test_a_subclass_keeps_its_own_names_and_the_numbers_of_its_layers():
    class Annealed(nn.Linear):
        def __init__(self):
            super().__init__(1, 2)
            self.temperature = 1.0

    class Named(DQNPolicy):
        def __init__(self):
            self.early, self.shared = 0, np.zeros(1)
            super().__init__({}, Annealed())
            self._state, self._updates, self.view = 0, 0, torch.from_numpy(self.shared)

        def compute(self):
            return self.early, self._state, self._updates, self.model.temperature, self.view.item()

    saved, resumed = Named(), Named()
    saved.state_dict()
    saved.early, saved._state, saved._updates, saved.model.temperature, saved.shared[0] = 1, 2, 3, 4, 5
    resumed.load_state_dict(saved.state_dict())
    assert resumed.compute() == (1, 2, 3, 4, 5)
    resumed.shared += 1
    assert resumed.view == 6


def test_a_module_that_is_added_later_is_named_at_once_and_no_resume_goes_on_without_it(caplog):
    saved, resumed = (Hoarder({}, nn.Linear(1, 2)) for _ in range(2))
    saved.state_dict()
    saved.nested["layers"].append(nn.Linear(1, 1))
    state = saved.state_dict()
    assert "Hoarder.nested['layers'][1] was added during the run" in caplog.text
    with pytest.raises(UsageError, match=r"Hoarder\.nested\['layers'\]\[1\] was made during the run"):
        resumed.load_state_dict(state)


class Locked:
    def state_dict(self):
        return {"lock": threading.Lock()}


class Loadable(Locked):
    def load_state_dict(self, state): ...


def holding(part):
    class Holder(DQNPolicy):
        def build(self):
            super().build()
            self.parts = [part]

    return settings(Holder)


@pytest.mark.parametrize(
    ("part", "message"),
    [(Loadable(), r"Holder.parts\[0\]\['lock'\] is a lock"), (Locked(), r"parts\[0\] has state_dict but no load_")],
)
def test_a_part_that_cannot_be_saved_is_an_error_at_the_start(part, message):
    with pytest.raises(UsageError, match=message):
        rlpipe.train(holding(part), steps=8)
    assert not Path("runs").exists()
    assert rlpipe.train(holding(part), steps=8, overrides={"snapshot.enabled": False}).summary["train_iter"] == 1


def test_an_object_that_offers_no_state_is_named_in_a_warning(caplog):
    rlpipe.train(holding(threading.Lock()), steps=8)
    assert "Snapshots leave out Holder.parts[0], a lock" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("compiles", [False, pytest.param(bool(shutil.which("c++")), marks=pytest.mark.slow)])
def test_a_number_that_decays_is_followed_and_resumes_exactly(compiles, caplog):
    own = {"policy.type": "tests.own:Decaying", "policy.compile": compiles, "policy.learn.update_per_collect": 1}
    cfg = config(DQN, own, {"max_env_step": 208, "metrics.every_steps": 16})
    whole = rlpipe.train(cfg, out="whole")
    assert [row["weight"] for row in whole.metrics if "weight" in row] == pytest.approx(0.9 ** np.arange(1, 12))
    assert caplog.text.count("self.weight keeps changing") == 1
    for env_step in (80, 112, 176):
        crashed(cfg, env_step)
    rlpipe.resume("broken")
    assert outcome("broken") == outcome("whole")


@pytest.mark.slow_after_first
@pytest.mark.parametrize("optimizer", ["adamw", "rmsprop", "sgd"])
def test_each_optimiser_resumes_exactly_and_cannot_be_swapped(optimizer):
    learn = {"policy.learn.optimizer": optimizer, "policy.learn.weight_decay": 0.01, "policy.learn.lr_warmup": 20}
    options = {"policy.learn.optimizer_kwargs": {} if optimizer == "adamw" else {"momentum": 0.5}}
    cfg = config(DQN, learn, options, {"max_env_step": 160})
    rlpipe.train(cfg, out="whole")
    crashed(cfg, 112)
    with pytest.raises(UsageError, match=f"policy.learn.optimizer {optimizer}, and cannot go on with"):
        rlpipe.resume("broken", overrides={"policy.learn.optimizer": "torch.optim:RMSprop"})
    rlpipe.resume("broken")
    assert outcome("broken") == outcome("whole")
