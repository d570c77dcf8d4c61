"""What a middleware changes during a run takes effect at the next iteration, or is refused with the cause."""

import pytest
import torch
from torch import nn

from rlpipe import UsageError
from rlpipe.recipes import pipeline
from rlpipe.utils import set_pkg_seed
from tests.kit import build, run, same_weights

OVERRIDES = {
    "dqn": {"policy.model.activation": "relu", "policy.model.head_hidden_size": None},
    "ppo": {"policy.model.share_encoder": True},
    "sac": {"env.env_id": "Pendulum-v1", "policy.random_collect_size": 0},
}


def changed_run(algo, change, overrides=None, steps=4):
    """The policy and its weights after each iteration, where `change` follows the second."""
    cfg, policy = build(algo, {**OVERRIDES[algo], "policy.eval.evaluator.eval_freq": 0, **(overrides or {})})
    weights = []

    def middleware(ctx):
        if ctx.total_step == 1:
            set_pkg_seed(1)
            change(cfg, policy)
        weights.append(policy.weights())

    return run(*pipeline(cfg, policy), middleware, steps=steps), policy, weights


def encoder(policy):
    return getattr(policy.model, "actor", policy.model).encoder


def moved(weights, step):
    return any(not torch.equal(weights[step - 1][x], weights[step][x]) for x in weights[0] if "encoder" in x)


@pytest.mark.parametrize("algo", OVERRIDES)
def test_a_layer_freezes_and_thaws(algo):
    cfg, policy = build(algo, OVERRIDES[algo])
    weights = []

    def toggle(ctx):
        encoder(policy).requires_grad_(ctx.total_step not in (1, 2))
        weights.append(policy.weights())

    run(*pipeline(cfg, policy), toggle, steps=5)
    assert [moved(weights, step) for step in range(1, 5)] == [True, False, False, True]
    assert policy.compute_backend.replays["updating"] == policy.compute_backend.steps[0].steps == 5


REPLACEMENTS = {
    "parameter": lambda layers: setattr(layers[0], "weight", nn.Parameter(torch.randn_like(layers[0].weight))),
    "data": lambda layers: setattr(layers[0].weight, "data", torch.randn_like(layers[0].weight)),
    "layer": lambda layers: layers.__setitem__(0, nn.Linear(layers[0].in_features, layers[0].out_features)),
}


@pytest.mark.slow_after_first
@pytest.mark.parametrize("algo", OVERRIDES)
@pytest.mark.parametrize("what", REPLACEMENTS)
def test_a_replaced_parameter_is_acted_with_and_trained(algo, what):
    def replace(cfg, policy):
        REPLACEMENTS[what](encoder(policy))

    contexts, policy, weights = changed_run(algo, replace)
    plain_contexts, _, plain = changed_run(algo, replace, {"policy.tape": False})
    assert contexts[-1].trajectories.action == pytest.approx(plain_contexts[-1].trajectories.action, abs=1e-5)
    torch.testing.assert_close(weights[-1], plain[-1])
    name = next(name for name in weights[0] if name.endswith("encoder.0.weight"))
    assert not torch.equal(weights[1][name], weights[2][name])
    assert policy.compute_backend.replays["acting"] == 16


def test_a_target_network_follows_a_replaced_parameter():
    def replace(cfg, policy):
        REPLACEMENTS["layer"](policy.model.encoder)
        policy.model.encoder[1] = nn.Tanh()

    _, policy, weights = changed_run("dqn", replace, {"policy.learn.target_update_freq": 2})
    assert same_weights(policy.target_network.state_dict()["network"], weights[-1])
    obs = -torch.ones(1, 1)  # BLAS may round the last bit by how the weights are aligned, which differs
    torch.testing.assert_close(policy.target_network(obs), policy.model(obs), rtol=0, atol=1e-7)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("place", ["cfg", "settings"])
@pytest.mark.parametrize(
    ("algo", "key", "value", "more"),
    [
        ("dqn", "discount_factor", 0.5, {}),
        ("dqn", "discount_factor", 0.5, {"policy.nstep": 3}),
        ("dqn", "discount_factor", 0.5, {"policy.reward_norm": True}),
        ("dqn", "nstep", 3, {}),
        ("dqn", "learn.batch_size", 4, {}),
        ("dqn", "collect.n_sample", 12, {}),
        ("ppo", "collect.discount_factor", 0.5, {}),
        ("ppo", "learn.entropy_weight", 0.5, {}),
        ("sac", "learn.learning_rate_q", 0.5, {}),
        ("sac", "learn.alpha", 0.5, {"policy.learn.auto_alpha": False}),
    ],
)
def test_a_changed_setting_is_as_if_the_run_had_been_resumed_with_it(place, algo, key, value, more, monkeypatch):
    def change(cfg, policy):
        *path, name = key.split(".")
        section = cfg.policy if place == "cfg" else policy.settings
        setattr(getattr(section, path[0]) if path else section, name, value)

    ours = changed_run(algo, change, {**more, "exp_name": "changed"})[2][-1]
    unchanged = changed_run(algo, lambda *_: None, {**more, "exp_name": "unchanged"})[2][-1]
    changed_run(algo, lambda *_: None, {**more, "exp_name": "half"}, steps=2)
    changed_run(algo, change, {**more, "exp_name": "changed_half"}, steps=2)
    for folder, overrides in (("half", {f"policy.{key}": value}), ("changed_half", {})):
        monkeypatch.setenv("RLPIPE_RESUME", folder)
        assert same_weights(changed_run(algo, change, {**more, **overrides})[2][-1], ours)
    assert not same_weights(ours, unchanged)


@pytest.mark.parametrize(
    ("algo", "change", "message"),
    [
        ("dqn", lambda cfg, policy: setattr(cfg.policy.other.eps, "end", 0.5), "other.eps.end was changed from 0.05"),
        ("dqn", lambda cfg, policy: setattr(policy.settings.learn, "optimizer", "sgd"), "read only at the start"),
        ("dqn", lambda cfg, policy: setattr(cfg.policy, "discount_factor", 2), "policy.discount_factor is 2"),
        ("dqn", lambda cfg, policy: setattr(policy, "model", nn.Linear(1, 2)), "policy.model was replaced"),
        ("sac", lambda cfg, policy: setattr(cfg.policy.learn, "alpha", 0.5), "learn.alpha was changed"),
        ("sac", lambda cfg, policy: setattr(policy.model, "critic", nn.Linear(1, 1)), "an update step of its own"),
    ],
)
def test_what_cannot_take_effect_is_refused(algo, change, message):
    with pytest.raises(UsageError, match=message):
        changed_run(algo, change)


def test_a_users_schedule_on_the_config_resumes_and_may_end_at_zero(monkeypatch):
    def final_rates(steps):
        cfg, policy = build("dqn", {"policy.learn.learning_rate": 1.0})
        rates = []

        def anneal(ctx):
            rates.append(policy.settings.learn.learning_rate)
            cfg.policy.learn.learning_rate -= 0.25

        run(*pipeline(cfg, policy), anneal, steps=steps)
        return rates

    assert final_rates(2) == [1, 0.75]
    monkeypatch.setenv("RLPIPE_RESUME", "run")
    assert final_rates(4) == [0.5, 0.25]
