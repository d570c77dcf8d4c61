import pytest

import rlpipe
from rlpipe.config import load_config
from rlpipe.run.weights import load_weights
from tests.kit import same_weights, settings

CASES = [("dqn", "CartPole-v1"), ("ppo", "CartPole-v1"), ("ppo", "Pendulum-v1"), ("ppg", "CartPole-v1")]


def last(run):
    assert run.summary["train_iter"] == 12
    return load_weights(run.weights_path("last"))[0]


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("algo", "env_id"), CASES)
def test_the_same_seed_gives_the_same_weights_and_another_does_not(algo, env_id):
    first, again, other = (rlpipe.train(settings(algo, {"env.env_id": env_id}), seed=s, steps=96) for s in (1, 1, 2))
    assert same_weights(last(first), last(again))
    assert not same_weights(last(first), last(other))
    assert [run.path.name for run in (first, again, other)] == ["run", "run_2", "run_3"]


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("algo", "env_id"), CASES)
def test_a_runs_config_trains_the_same_run_again(algo, env_id, caplog):
    first = rlpipe.train(settings(algo, {"env.env_id": env_id}), seed=3, steps=96, out="first")
    again = rlpipe.train(first.config_path)
    assert same_weights(last(first), last(again))
    assert load_config(again.config_path).seed == 3
    assert caplog.messages == []


@pytest.mark.parametrize("algo", ["dqn", "ppo", "ppg"])
def test_how_often_it_evaluates_does_not_change_what_it_learns(algo):
    config = settings(algo, {"env.env_id": "CartPole-v1"})
    never, often = (rlpipe.train(config, steps=96, overrides={"policy.eval.evaluator.eval_freq": f}) for f in (0, 2))
    assert same_weights(last(never), last(often))
    assert never.summary["best_eval_return"] is None


@pytest.mark.parametrize(
    ("keywords", "advice"),
    [
        ({"step": 10}, "step is not a keyword of train(); did you mean steps?"),
        ({"step": 10, "collectors": 2}, "did you mean steps?"),
        ({"colectors": 2}, "did you mean collectors?"),
        ({"port": 5000, "collectors": 2}, "did you mean ports?"),
        ({"batch_size": 4}, "move it to overrides, as policy.learn.batch_size"),
        ({"total_timesteps": 10}, "it takes config, seed, steps, out,"),
        ({"ports": 5000}, "add --collectors N"),
    ],
)
def test_a_mistyped_keyword_gets_the_help_that_a_config_key_does(keywords, advice):
    with pytest.raises(rlpipe.UsageError) as refusal:
        rlpipe.train(settings(), **keywords)
    assert advice in str(refusal.value)
