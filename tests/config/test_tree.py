"""The compiled config is one typed tree, which a policy shares with the middleware."""

import copy
import pickle
from typing import Annotated

import cloudpickle
import pytest
import torch
from pydantic import Field

import rlpipe
from rlpipe import UsageError
from rlpipe.config import Config, compile_config, load_config
from rlpipe.config.schema import budget_of
from rlpipe.data import Batch
from rlpipe.model import VAC
from rlpipe.policy import DQNPolicy
from rlpipe.policy.algorithms.dqn import DQNLearnSettings
from rlpipe.recipes import pipeline
from rlpipe.utils.settings import Positive, Rule
from tests.compute.helpers import Taped
from tests.kit import build, run, settings


class OwnLearnSettings(DQNLearnSettings):
    heat: Annotated[Positive, Rule.FIXED] = 1.0


class OwnSettings(DQNPolicy.Settings):
    learn: OwnLearnSettings = Field(default_factory=OwnLearnSettings)


class Own(DQNPolicy):
    Settings = OwnSettings


OWN = {"policy.type": f"{__name__}:Own"}


def test_a_policy_keeps_the_very_section_that_it_is_given():
    cfg, policy = build()
    assert (type(cfg), type(cfg.policy)) == (Config, DQNPolicy.Settings)
    assert policy.settings is cfg.policy


def test_a_subclass_with_more_keys_than_the_configs_type_shares_the_section_too():
    cfg = compile_config(settings())
    policy = Own(cfg.policy)
    assert policy.settings is cfg.policy
    assert cfg.model_dump()["policy"]["learn"]["heat"] == 1


@pytest.mark.parametrize(
    "copied",
    [copy.deepcopy, lambda cfg: pickle.loads(cloudpickle.dumps(cfg)), lambda cfg: compile_config(load_config(cfg))],
)
def test_a_copy_is_equal_and_apart(copied):
    changes = {"mine.rate": 1, "policy.learn.param_groups": [{"params": "encoder"}], "env.kwargs": {"length": 3}}
    cfg = compile_config(settings("dqn", changes))
    other = copied(cfg)
    assert other == cfg
    other.mine.rate, other.policy.nstep, other.env.kwargs["length"] = 2, 2, 2
    assert (cfg.mine.rate, cfg.policy.nstep, cfg.env.kwargs["length"]) == (1, 1, 3)
    assert (other["mine"]["rate"], other.get("policy").get("nstep")) == (2, 2)
    with pytest.raises(UsageError, match=r"^policy\.learn\.batch_size is 0"):
        other.policy.learn.batch_size = 0


def test_the_models_section_leaves_room_for_an_encoder_instance():
    model = compile_config(settings("ppo")).policy.model
    encoder = torch.nn.Linear(1, 4)
    assert encoder in list(VAC(**model, encoder=encoder).modules())


def test_a_compiled_config_trains_and_is_left_as_it_was():
    cfg = compile_config(settings())
    before = copy.deepcopy(cfg)
    assert rlpipe.train(cfg, steps=16, out="run").summary["env_step"] == 16
    assert cfg == before


def test_keys_are_checked_before_a_dataset_or_an_env_is_opened():
    config = {"env": {"env_id": "Absent-v0"}, "policy": {"type": "cql", "dataset": "absent.npz", "nstep": 0}}
    with pytest.raises(UsageError, match=r"^policy\.nstep is 0[^\n]*$"):
        compile_config(config)


@pytest.mark.parametrize(("algo", "counter", "budget"), [("dqn", "env_step", 5), ("bc", "train_iter", 7)])
def test_the_algorithms_settings_say_what_limits_a_run(algo, counter, budget):
    cfg = Config.parse({"max_env_step": 5, "policy": {"type": algo, "max_updates": 7}})
    assert (cfg.policy.clock.counter, budget_of(cfg)) == (counter, budget)


def test_a_rule_on_a_users_key_holds_during_a_run_and_on_resume():
    cfg = compile_config(settings("dqn", OWN))
    assert {"seed", "recipe", "policy.learn.heat"} <= set(cfg.keys_with(Rule.FIXED))
    with pytest.raises(UsageError, match=r"policy\.learn\.heat was changed from 1\.0 to 2\.0"):
        run(*pipeline(cfg), lambda ctx: cfg.policy.learn.update(heat=2))
    trained = rlpipe.train(settings("dqn", OWN), steps=16, out="trained")
    with pytest.raises(UsageError, match=r"has policy\.learn\.heat 1\.0, and cannot go on with 2\.0"):
        rlpipe.resume(trained, steps=32, overrides={"policy.learn.heat": 2})


def test_a_change_inside_a_mapping_that_is_read_at_the_start_is_refused():
    cfg, policy = build()
    with pytest.raises(UsageError, match=r"policy\.learn\.optimizer_kwargs\.eps was changed from None to 0\.5"):
        run(*pipeline(cfg, policy), lambda ctx: cfg.policy.learn.optimizer_kwargs.update(eps=0.5))


def test_weights_load_after_a_schedule_has_ended_at_zero():
    cfg, policy = build()
    run(*pipeline(cfg, policy), lambda ctx: cfg.policy.learn.update(learning_rate=0), steps=2)
    loaded = rlpipe.load_policy("run", checkpoint="last").policy
    torch.testing.assert_close(loaded.weights(), policy.weights(), rtol=0, atol=0)


def test_a_policy_does_not_run_with_a_change_that_was_made_for_a_second_one():
    cfg, first = build()
    cfg.policy.discount_factor = 0.5
    second = DQNPolicy(cfg.policy)
    with pytest.raises(UsageError, match=r"policy\.discount_factor is 0\.5 for both, though this one had 0\.99"):
        run(*pipeline(cfg, first))
    assert run(*pipeline(cfg, second))[-1].train_iter == 1


def test_one_config_serves_one_policy_after_another(caplog):
    caplog.set_level("INFO")
    cfg = compile_config(settings())
    for rate in (0.1, 0.2):
        cfg.exp_name, cfg.policy.learn.learning_rate, cfg.policy.model.dueling = f"run_{rate}", rate, rate == 0.1
        run(*pipeline(cfg), lambda ctx: cfg.policy.learn.update(learning_rate=0.5))
        assert cfg.policy.learn.learning_rate == 0.5
    assert "earlier run" not in caplog.text
    assert DQNPolicy(cfg.policy).settings.learn.learning_rate == 0.2
    assert "policy.learn.learning_rate is 0.2 again; an earlier run had changed it to 0.5" in caplog.messages


def test_a_policy_cannot_go_on_once_a_new_one_has_undone_its_changes():
    cfg, first = build()
    run(*pipeline(cfg, first), lambda ctx: cfg.policy.learn.update(learning_rate=0.5))
    DQNPolicy(cfg.policy)
    with pytest.raises(UsageError, match=r"Two policies share one cfg\.policy.*this one had 0\.5"):
        run(*pipeline(cfg, first))


@pytest.mark.parametrize(("section", "name", "value"), [("learn", "optimizer", "sgd"), (None, "learn", {})])
def test_a_change_that_comes_after_the_policy_has_used_the_key_is_refused(section, name, value):
    cfg, policy = build()
    cfg.policy.get(section, cfg.policy)[name] = value
    with pytest.raises(UsageError, match=f"{name} was assigned after the policy was built"):
        run(*pipeline(cfg, policy))


def test_an_acting_copy_follows_changes_and_changes_back():
    cfg, policy = build()
    acting = copy.deepcopy(policy)
    for value in (0.5, 0.99):
        cfg.policy.discount_factor = value
        assert acting.settings.discount_factor != value
        acting.live_settings.follow(policy.live_settings)
        assert acting.settings.discount_factor == value


class Scaled(torch.nn.Module):
    def __init__(self, cfg, read):
        super().__init__()
        self.cfg, self.read = cfg, read

    def forward(self, batch):
        return {"y": batch.x * self.read(self.cfg)}


READS = {
    "attribute": lambda cfg: cfg.policy.nstep,
    "item": lambda cfg: cfg["policy"]["nstep"],
    "get": lambda cfg: cfg.policy.get("nstep"),
    "own key": lambda cfg: cfg.scale,
    "own section": lambda cfg: cfg.mine.scale,
}


@pytest.mark.parametrize("read", READS)
def test_a_tape_never_replays_a_stale_setting(read):
    cfg = Config.parse({"policy": {"type": "dqn"}, "scale": 1, "mine": {"scale": 1}})
    model, taped, results = Scaled(cfg, READS[read]), Taped(), []
    for value in (1, 1, 2, 2, 3):
        cfg.policy.nstep = cfg.scale = cfg.mine.scale = value
        results.append(taped.on_tensors(model, Batch(x=torch.ones(1)))["y"].item())
    assert (results, taped.replays) == ([1, 1, 2, 2, 3], 0 if read in ("item", "get") else 5)  # those run plain
