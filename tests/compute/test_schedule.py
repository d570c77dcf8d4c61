import numpy as np
import pytest
import torch

import rlpipe
from rlpipe import UsageError
from rlpipe.compute.schedule import Schedule
from rlpipe.policy import LearnSettings
from tests.kit import build, mean_return, settings


@pytest.mark.parametrize(
    ("learn", "expected"),
    [
        ({"lr_schedule": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"lr_schedule": "cosine"}, [1, 0.853553, 0.5, 0.146447]),
        ({"lr_warmup": 3}, [1 / 3, 2 / 3, 1, 1]),
        ({"lr_warmup": 0.5, "lr_schedule": "linear"}, [0, 0.375, 0.5, 0.25]),
    ],
)
def test_the_learning_rate_follows_its_schedule(learn, expected):
    overrides = {f"policy.learn.{key}": value for key, value in {**learn, "learning_rate": 0.1}.items()}
    run = rlpipe.train(settings("ppo", {**overrides, "metrics.every_steps": 8}), steps=32)
    rates = [row["learning_rate"] for row in run.metrics if "learning_rate" in row]
    assert rates == pytest.approx(0.1 * np.array(expected), abs=1e-6)


def test_the_kl_schedule_steers_towards_its_target_within_limits():
    schedule, learn, factors = Schedule(), LearnSettings(lr_schedule="kl", lr_target_kl=0.1), []
    for kl in [0.04, 0.06, 0.19, 0.21, 0.21, *[0.0] * 9]:
        schedule.follow_kl(learn, [{"approx_kl": torch.tensor(kl - 0.01)}, {"approx_kl": torch.tensor(kl + 0.01)}])
        factors.append(schedule.factor(learn, 1))
    assert (factors[:5], factors[-1]) == (pytest.approx([1.5, 1.5, 1.5, 1, 1 / 1.5]), 10)


@pytest.mark.parametrize(
    ("learn", "message"),
    [
        ({"lr_schedule": "kl"}, "report no metric approx_kl"),
        ({"lr_schedule": "cosine"}, "lr_schedule needs a step budget"),
        ({"lr_warmup": 0.1}, "lr_warmup needs a step budget"),
        ({"param_groups": [{"params": "encodr", "learning_rate": 0}]}, "names 'encodr'.* the model has encoder.1"),
    ],
)
def test_a_schedule_or_a_group_that_could_do_nothing_is_refused(learn, message):
    with pytest.raises(UsageError, match=message):
        rlpipe.train(settings("dqn", {f"policy.learn.{key}": value for key, value in learn.items()}))


def test_groups_go_by_names_in_the_whole_model():
    overrides = {"env.env_id": "Pendulum-v1", "policy.random_collect_size": 0}
    cfg, policy = build(
        "sac", {**overrides, "policy.learn.param_groups": [{"params": "critic.first", "learning_rate": 0}]}
    )
    before = policy.weights()
    after = rlpipe.load_policy(rlpipe.train(cfg, steps=16), checkpoint="last").policy.weights()
    still = {name for name in before if torch.equal(before[name], after[name])}
    assert still == {name for name in before if name.startswith("critic.first.")} != set()


@pytest.mark.exhaustive_after_first
@pytest.mark.slow
@pytest.mark.parametrize(
    "learn",
    [
        {"optimizer": "adamw", "weight_decay": 0.01},
        {"optimizer": "rmsprop", "learning_rate": 3e-4},
        {"optimizer": "sgd", "learning_rate": 0.01, "optimizer_kwargs": {"momentum": 0.9}},
        {"optimizer": "torch.optim:RAdam"},
    ],
    ids=lambda learn: learn["optimizer"],
)
def test_each_optimiser_solves_cartpole(learn):
    run = rlpipe.train("cartpole_ppo", overrides={f"policy.learn.{key}": value for key, value in learn.items()})
    assert run.summary["status"] == "solved"
    assert mean_return(run) > 300
