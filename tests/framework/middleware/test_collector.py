import gymnasium
import numpy as np
import pytest

from rlpipe import UsageError
from rlpipe.envs import EnvsRestarted, SerialEnvManager
from rlpipe.framework import Task
from rlpipe.framework.middleware import EpisodeCollector, StepCollector, eps_greedy_handler, interaction_evaluator
from rlpipe.run import Run
from tests.kit import build, counters, run, settings
from tests.toys import Counter


def cartpoles(count):
    return SerialEnvManager([lambda: gymnasium.make("CartPole-v1")] * count)


def test_trajectories_are_time_major_and_keep_final_observations():
    cfg, policy = build("ppo")
    first, second = run(StepCollector(cfg, policy.collect_mode, counters(3, 10)), steps=2)
    batch = first.trajectories
    assert batch.obs[..., 0].T.tolist() == [[0, 1, 2, 0], [0, 1, 2, 3]]
    assert batch.next_obs[..., 0].T.tolist() == [[1, 2, 3, 1], [1, 2, 3, 4]]
    assert batch.truncated.T.tolist() == [[False, False, True, False], [False] * 4]
    assert not batch.terminated.any()
    assert {batch[name].shape for name in ("action", "reward", "stream", "log_prob", "value")} == {(4, 2)}
    assert second.trajectories.obs[0, :, 0].tolist() == [1, 4]
    assert (second.env_step, second.env_episode) == (16, 2)
    assert (second.trajectories.stream == batch.stream[0]).all()


def test_each_restart_of_an_env_begins_a_stream_of_its_own_with_no_memory():
    class Failing(SerialEnvManager):
        failures = iter([[], [0], [], [1], [], [0], []])

        def step(self, actions):
            if indices := next(self.failures):
                raise EnvsRestarted(indices, np.full((2, 1), 9, np.float32))
            return super().step(actions)

    cfg, policy = build("ppo", {"policy.model.rnn": "gru", "policy.learn.sequence_length": 2})
    for parameter in policy.model.parameters():
        parameter.data.fill_(0.1)
    steps = run(StepCollector(cfg, policy.collect_mode, Failing([lambda: Counter(10)] * 2)))[0].trajectories
    assert steps.obs[..., 0].T.tolist() == [[0, 9, 2, 9], [0, 1, 9, 3]]
    assert steps.state.any(2).T.tolist() == [[False, False, True, False], [False, True, False, True]]
    assert len(np.unique(steps.stream)) == 5


def test_n_sample_rounds_up_to_a_multiple_of_the_env_count():
    cfg, policy = build("ppo")
    assert run(StepCollector(cfg, policy.collect_mode, counters(3, 3, 3)))[0].env_step == 9


def test_three_episodes_of_five_steps_are_logged_as_5_5_5():
    cfg, policy = build("ppo", {"policy.collect.n_sample": 1, "metrics.every_steps": 1})
    run(StepCollector(cfg, policy.collect_mode, counters(5)), steps=15)
    rows = [(row["env_step"], row["episode_length"], row["episode_return"]) for row in Run.open("run").metrics]
    assert rows == [(5, 5, 5), (10, 5, 5), (15, 5, 5)]


def first_steps(seed, collectors=1):
    cfg, policy = build("ppo", {"seed": seed, "env.env_id": "CartPole-v1"})
    batches, pipeline = [], []
    for _ in range(collectors):
        pipeline += [StepCollector(cfg, policy.collect_mode, cartpoles(4)), lambda c: batches.append(c.trajectories[0])]
    run(*pipeline)
    return [tuple(row) for batch in batches for row in batch.obs], [id for batch in batches for id in batch.stream]


def test_seeds_0_and_1_give_eight_different_first_observations_and_repeat_them():
    assert len({*first_steps(0)[0], *first_steps(1)[0]}) == 8
    assert first_steps(0) == first_steps(0)


def test_two_collectors_give_eight_different_first_observations_and_streams():
    observations, streams = first_steps(0, collectors=2)
    assert (len(set(observations)), len(set(streams))) == (8, 8)


def test_evaluation_never_moves_a_training_stream():
    cfg, policy = build("ppo", {"env.env_id": "CartPole-v1", "policy.collect.n_sample": 64})
    alone = run(StepCollector(cfg, policy.collect_mode, cartpoles(2)))
    evaluator = interaction_evaluator(cfg, policy.eval_mode, cartpoles(2))
    after = run(evaluator, StepCollector(cfg, policy.collect_mode, cartpoles(2)))
    assert np.array_equal(alone[0].trajectories.obs, after[0].trajectories.obs)


def test_the_episode_collector_delivers_whole_episodes_and_loses_none():
    cfg, policy = build("ppo", {"policy.collect.n_episode": 2})
    contexts = run(EpisodeCollector(cfg, policy.collect_mode, counters(2, 4)), steps=3)
    assert [ctx.trajectories.obs[:, 0, 0].tolist() for ctx in contexts] == [
        [0, 1, 0, 1],
        [0, 1, 2, 3, 0, 1],
        [0, 1, 0, 1, 2, 3],
    ]
    assert [[each.length for each in ctx.finished_episodes] for ctx in contexts] == [[2, 2], [4, 2], [2, 4]]
    assert (contexts[-1].env_step, contexts[-1].env_episode) == (16, 6)


@pytest.mark.parametrize(("kind", "expected"), [("linear", [1, 0.6, 0.2, 0.2]), ("exp", [1, 0.6852, 0.4943, 0.3785])])
def test_epsilon_follows_the_env_step(kind, expected):
    cfg, policy = build("dqn", {"policy.other.eps": {"type": kind, "start": 1, "end": 0.2, "decay": 16}})
    contexts = run(eps_greedy_handler(cfg), StepCollector(cfg, policy.collect_mode, counters(3, 3)), steps=4)
    assert [ctx.collect_kwargs["eps"] for ctx in contexts] == pytest.approx(expected, abs=1e-4)


def test_dqn_without_an_epsilon_is_refused_even_after_an_undeclared_middleware():
    cfg, policy = build()
    for earlier in ([], [lambda ctx: None]):
        with pytest.raises(UsageError, match="add eps_greedy_handler before"):
            run(*earlier, StepCollector(cfg, policy.collect_mode, counters(3)))


def test_wrong_arguments_are_explained():
    cfg, policy = build("ppo")
    with pytest.raises(UsageError, match="takes an env manager"):
        StepCollector(cfg, policy.collect_mode, Counter())
    with pytest.raises(UsageError, match="that compile_config returns"):
        StepCollector(settings("ppo", {"seed": 0}), policy.collect_mode, counters(3))
    with pytest.raises(UsageError, match="remove random_collect_size"):
        StepCollector(cfg, policy.collect_mode, counters(3), random_collect_size=10)
    with pytest.raises(UsageError, match=r"obs_shape is \[1\], but CartPole-v1 needs \[4\]"):
        run(StepCollector(cfg, policy.collect_mode, cartpoles(1)))


def test_leaving_the_task_closes_all_envs_after_an_error():
    closed = []

    class Closing(Counter):
        def close(self):
            closed.append(self)

    cfg, policy = build("ppo")
    with pytest.raises(ZeroDivisionError), Task().start() as task:
        task.use(interaction_evaluator(cfg, policy.eval_mode, SerialEnvManager([Closing] * 2)))
        task.use(StepCollector(cfg, policy.collect_mode, SerialEnvManager([Closing] * 3)))
        task.use(lambda ctx: 1 / 0).run()
    assert len(closed) == 5


def test_episodes_that_do_not_end_are_logged(caplog, monkeypatch):
    caplog.set_level("INFO")
    monkeypatch.setattr("rlpipe.framework.middleware.collector._LONG_EPISODE", 16)
    cfg, policy = build("ppo", {"policy.collect.n_episode": 1})
    run(StepCollector(cfg, policy.collect_mode, counters(5)), steps=3)
    assert "No training episode" not in caplog.text
    run(StepCollector(cfg, policy.collect_mode, counters(99)), steps=3)
    assert caplog.text.count("No training episode has ended in 16 steps") == 1
    monkeypatch.setattr("rlpipe.framework.middleware.collector._SILENT_SECONDS", 0)
    run(EpisodeCollector(cfg, policy.collect_mode, counters(5)))
    assert "0 of 1 episodes have ended" in caplog.text
