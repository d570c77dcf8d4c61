"""Turn-based games, self-play, and evaluation by matches."""

import json
import pickle
import runpy
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo.classic import tictactoe_v3

import rlpipe
from rlpipe import UsageError
from rlpipe.cli import main
from rlpipe.config import compile_config, read_policy
from rlpipe.data import Batch
from rlpipe.data.turns import Turns
from rlpipe.envs import make_manager
from rlpipe.framework import middleware as mw
from rlpipe.framework.context import Evaluation
from rlpipe.framework.middleware.rating import elo_difference
from rlpipe.recipes import collection, evaluation
from tests.games import TICTACTOE, Nim, Pennies, Scripted, cheat, greedy, one, perfect, timid, zero
from tests.kit import build, run, same_weights, settings

NIM = {"env.env_id": Nim}
CONNECT_FOUR = "pettingzoo:pettingzoo.classic.connect_four_v3"


def collected(env, iterations, algo="ppo", **overrides):
    cfg, policy = build(algo, {"env.env_id": env, "env.collector_env_num": 1, **overrides})
    return run(*collection(cfg, policy), steps=iterations)


def rows_of(contexts, column):
    return Batch.concatenate([ctx.trajectories[:, column][ctx.trajectories.valid[:, column]] for ctx in contexts])


@pytest.mark.parametrize("moves_per_rollout", [1, 2, 3, 4, 12])
def test_a_row_has_all_that_its_player_gets_until_it_moves_again_and_what_it_sees_then(moves_per_rollout):
    """The numbers are read from `Scripted.script`, which is played twice."""
    contexts = collected(Scripted, 12 // moves_per_rollout, **{"policy.collect.n_sample": moves_per_rollout})
    assert (contexts[-1].env_step, contexts[-1].env_episode) == (12, 2)
    expected = [  # the move, the next one that the player sees, the reward, terminated and truncated
        [(0, 1, 0, False, False), (1, 4, 7, False, False), (4, 6, 32, True, False)],
        [(2, 4, 8, True, False)],
        [(3, 5, 16, False, False), (5, 6, -32, False, True)],
    ]
    for player, turns in enumerate(expected):
        rows = rows_of(contexts, player)
        found = zip(rows.obs[:, 0], rows.next_obs[:, 0], rows.reward, rows.terminated, rows.truncated, strict=True)
        assert list(found) == turns * 2
        assert (rows.obs[:, 1] == player).all() and (rows.next_obs[:, 1] == player).all()
        assert (rows.action_mask == (np.arange(3) != player)).all()
        assert (rows.next_action_mask == rows.action_mask)[~(rows.terminated | rows.truncated)].all()
    episode = next(each for ctx in contexts for each in ctx.finished_episodes)
    assert (episode.length, episode.info) == (6, {"return/a": 39, "return/b": 8, "return/c": 84})


def test_the_losers_last_row_has_the_loss_and_is_terminated():
    (ctx,) = collected(TICTACTOE, 1, **{"policy.collect.n_sample": 90})
    for column, name in enumerate(["player_1", "player_2"]):
        rows = rows_of([ctx], column)
        assert rows.reward[rows.terminated].tolist() == [each.info[f"return/{name}"] for each in ctx.finished_episodes]
        assert {-1, 1} <= set(rows.reward[rows.terminated]) and not rows.reward[~rows.terminated].any()


def test_advantages_follow_a_players_own_turns():
    overrides = {"policy.collect.n_sample": 6, "policy.collect.discount_factor": 0.5, "policy.collect.gae_lambda": 1}
    cfg, policy = build("ppo", {"env.env_id": Scripted, "env.collector_env_num": 1, **overrides})
    contexts = run(*collection(cfg, policy), mw.gae_estimator(cfg, policy.collect_mode))
    assert rows_of(contexts, 0).value_target == pytest.approx([7 / 2 + 32 / 4, 7 + 32 / 2, 32])


def test_a_move_whose_env_was_restarted_is_dropped():
    flags = np.zeros((3, 1), bool)
    steps = Batch(obs=np.arange(3)[:, None], reward=np.ones((3, 1)), terminated=flags, truncated=flags, valid=~flags)
    rows = Turns().transitions(Batch(steps, next_obs=steps.obs + 1, stream=np.array([[5], [6], [6]])))
    assert rows.obs[rows.valid].tolist() == [1]


def test_a_memory_advances_only_on_its_players_turns():
    memory = {"policy.model.rnn": "gru", "policy.learn.sequence_length": 2, "policy.collect.n_sample": 12}
    rows = rows_of(collected(Scripted, 1, **memory), 2)
    assert not rows.state[[0, 2]].any() and rows.next_state.any(1).all()
    assert (rows.state[1] == rows.next_state[0]).all()


def test_against_a_fixed_opponent_the_seats_alternate_and_only_the_learners_moves_are_valid():
    contexts = collected(Nim, 1, **{"games.opponents": timid, "policy.collect.n_sample": 200})
    first, second = rows_of(contexts, 0), rows_of(contexts, 1)
    assert abs(first.terminated.sum() - second.terminated.sum()) <= 1
    for rows in (first, second):
        taken = rows.obs.argmax(1) - rows.next_obs.argmax(1)
        assert (taken == rows.action + 2)[~rows.terminated].all(), "its own stones, and then the opponent's one"
    scores = [each.score for each in contexts[0].finished_episodes]
    assert scores[0::2] == second.reward[second.terminated].tolist()
    assert scores[1::2] == first.reward[first.terminated].tolist()


def test_the_pool_is_bounded_and_its_weights_play_the_other_seat():
    pool = {"games.pool_every": 40, "games.pool_size": 2, "games.pool_share": 1, "policy.collect.n_sample": 40}
    cfg, policy = build("dqn", {**NIM, **pool, "policy.other.eps": {"start": 0, "end": 0}})
    exploration, collector = collection(cfg, policy)
    bias = [each for name, each in policy.model.named_parameters() if each.shape == (2,)][-1]

    def prefer(ctx):  # the pool gets weights that take one stone, while the learner takes two
        bias.data[:] = bias.new_tensor([-99, 99] if ctx.total_step >= 4 else [99, -99])
        collector._pool_due.period = 0 if ctx.total_step >= 4 else 40

    contexts = run(prefer, exploration, collector, steps=6)
    assert len(collector.pool) == 2
    rows = rows_of(contexts[-1:], 0)
    assert set(zip(rows.obs.argmax(1), rows.next_obs.argmax(1), strict=True)) == {(5, 2), (2, 0)}


@pytest.mark.parametrize(
    ("player", "opponent", "shares"),
    [
        (perfect, perfect, (0.5, 0, 0.5)),
        (perfect, timid, (1, 0, 0)),
        (timid, perfect, (0, 0, 1)),
        (greedy, greedy, (0.5, 0, 0.5)),
    ],
)
def test_a_match_takes_the_seats_in_turn(player, opponent, shares):
    result = rlpipe.evaluate(player, env=Nim, against=opponent, episodes=12)
    assert (result.info["wins"], result.info["draws"], result.info["losses"]) == shares
    assert result.mean_return == shares[0] - shares[2]


def test_agents_that_act_at_once_play_matches_by_sides():
    result = rlpipe.evaluate(one, env=Pennies, against=zero, episodes=4)
    assert result.returns == [3] * 4 and result.info["wins"] == 1
    assert rlpipe.evaluate(one, env=Pennies, against=one).info["draws"] == 1


def test_agents_that_act_at_once_learn_only_from_their_own_side():
    (ctx,) = collected(Pennies, 1, "ippo", **{"games.opponents": zero, "policy.collect.n_sample": 6})
    rows = ctx.trajectories
    assert rows.valid.tolist() == [[False, False, True]] * 3 + [[True, True, False]] * 3
    assert not rows.action[~rows.valid].any() and not rows.reward[~rows.valid].any()
    assert rows.reward[:3, 2].tolist() == rows.action[:3, 2].tolist()


@pytest.mark.parametrize(
    ("algo", "overrides", "competitive", "opponents", "against"),
    [
        ("ppo", NIM, True, ["self"], ["random"]),
        ("ppo", {**NIM, "env.kwargs.loser_gets": 0}, True, ["self"], ["random"]),
        ("ppo", {**NIM, "env.kwargs.loser_gets": 1}, False, ["self"], ["self"]),
        ("ppo", {**NIM, "env.kwargs.loser_gets": 1, "games.evaluate_against": "random"}, False, ["self"], ["random"]),
        ("ippo", {"env.env_id": Pennies}, True, ["self"], ["random"]),
        ("ippo", {"env.env_id": Pennies, "games.competitive": False}, False, None, None),
        ("ippo", {"env.env_id": "pettingzoo:mpe2.simple_spread_v4"}, False, None, None),
    ],
)
def test_the_rewards_tell_whether_players_compete(algo, overrides, competitive, opponents, against):
    games = compile_config(settings(algo, overrides)).games
    assert (games.competitive, games.opponents, games.evaluate_against) == (competitive, opponents, against)


@pytest.mark.parametrize(
    ("leads", "difference"),
    [([1, -1, 0], 0), ([0, 0], 0), ([1], 190.85), ([-7], -190.85), ([1, 1, 1, -1], 147.19), ([2, -1, -1], 0)],
)
def test_the_elo_difference(leads, difference):
    """With the added draw, one win is a score of 0.75, and three of four games 0.7."""
    assert elo_difference(leads) == pytest.approx(difference, abs=0.01)


def test_the_rating_and_not_the_return_chooses_best():
    cfg, policy = build("dqn", {**NIM, "env.n_evaluator_episode": 12, "policy.other.eps.end": 0})
    bias = [each for each in policy.model.parameters() if each.shape == (2,)][-1]

    def evaluate(ctx):  # always taking two stones beats always taking one, from either seat
        bias.data[:] = bias.new_tensor([-99, 99] if ctx.total_step == 1 else [99, -99])
        ctx.eval_output = Evaluation([ctx.total_step], [1], 0, 1 + ctx.total_step, policy.weights())

    contexts = run(evaluate, evaluation(cfg, policy)[1], mw.CkptSaver(cfg, policy), steps=3)
    ratings = [ctx.eval_output.info["rating"] for ctx in contexts]
    assert ratings[0] == 0 and ratings[1] == pytest.approx(400 * np.log10(25)) and ratings[2] < 200
    assert same_weights(rlpipe.load_policy("run").policy.weights(), contexts[1].eval_output.weights)


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_default_settings_learn_a_game_and_the_policy_plays_either_seat(algo, capsys):
    trained = rlpipe.train({"policy": {"type": algo}}, env=Nim, steps=6000 if algo == "ppo" else 3000, baseline=perfect)
    policy = rlpipe.load_policy(trained)
    assert [policy.act(stones, {"action_mask": [1, 1]}) for stones in (5, 4, 2)] == [2, 1, 2]
    assert "fresh games against random" in str(trained.verdict) and "baseline" in str(trained.verdict)
    assert {"eval_info/wins", "eval_info/rating"} <= trained.metrics[0].keys()
    for against, wins in [("tests.games:timid", 1), (str(trained.path), 0.5)]:
        capsys.readouterr()
        assert main(["eval", str(trained.path), "--against", against, "--json"]) == 0
        result = json.loads(capsys.readouterr().out)
        assert (result["wins"], result["draws"], result["losses"]) == (wins, 0, 1 - wins)


@pytest.mark.parametrize(
    ("algo", "overrides", "message"),
    [
        ("ppo", {"games.opponents": cheat}, r"cheat returned 2, which the action mask forbids.*\[1, 0\]"),
        ("ppo", {"games.evaluate_against": zero}, "zero returned 0; have it return an action in Discrete"),
        ("ppo", {"games.opponents": "randon"}, "no opponent .*randon; give random, self"),
        ("ppo", {"games.opponents": "tests.games:nobody"}, "nobody"),
        ("ppo", {"games.opponents": "random", "env.env_id": "CartPole-v1"}, "has one agent, and so no opponents"),
        ("ppo", {"policy.constraints": {"cost": 1}}, "policy.constraints is for a single agent, but nim is a turn"),
        ("ppo", {"games.evaluate_against": ["random", "self"]}, "list it alone"),
        ("ppo", {"games.opponents": 3}, "An opponent is self, random, a run or a function"),
        ("ppo", {"env.frame_stack": 2}, "env.frame_stack is for a single agent"),
        ("ippo", {}, "ippo is for agents that act at once, but nim is turn-based; use one of .*ppo"),
    ],
)
def test_bad_input_is_refused_and_leaves_no_folder(algo, overrides, message):
    with pytest.raises(UsageError, match=message):
        rlpipe.train(settings(algo, NIM | overrides), steps=16, out="run")
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"action_space": lambda env, agent: spaces.Discrete(3 + (agent == "c"))}, "c has .*Discrete.4.*Pad them"),
        ({"_was_dead_step": lambda env, action: None}, "has selected 'b', which is out of the game"),
        ({"reset": lambda env, seed: None}, "has no attribute agents"),
    ],
)
def test_a_faulty_game_is_explained(changes, message):
    with pytest.raises(UsageError, match=message):
        compile_config(settings("ppo", {"env.env_id": type("Faulty", (Scripted,), changes)}))


def test_a_run_is_an_opponent_if_it_has_the_same_spaces():
    nim = rlpipe.train(settings("dqn", NIM), steps=16)
    rival = rlpipe.train(settings("ppo", {**NIM, "games.opponents": [nim, "self"]}), steps=32)
    assert rival.summary["train_iter"] > 0
    with pytest.raises(UsageError, match=r"The opponent .* takes Discrete.6.*choose an env with the same spaces"):
        rlpipe.evaluate(zero, env=Scripted, against=nim)


def test_a_plain_collector_refuses_a_game():
    cfg, policy = build("ppo", NIM)
    with pytest.raises(UsageError, match="nim has turns or opponents; collect with SelfPlayCollector"):
        run(mw.StepCollector(cfg, policy.collect_mode, make_manager(cfg.env)))


@pytest.mark.slow
def test_a_game_works_with_collectors_workers_and_every_tool():
    import onnxruntime

    cfg = settings("ppo", {"env.env_id": "pettingzoo:classic/tictactoe-v3", "games.pool_every": 16})
    job = rlpipe.train(cfg, steps=128, collectors=2)
    assert job.summary["env_step"] == job.summary["transitions_consumed"] == 128
    assert "rating" in job.summary["best_eval_info"] and any("eval_info/rating" in row for row in job.metrics)
    here, in_workers = (
        rlpipe.train(cfg, steps=64, overrides={"env.manager.type": kind}) for kind in ("base", "subprocess")
    )
    assert same_weights(*(rlpipe.load_policy(each, checkpoint="last").policy.weights() for each in (here, in_workers)))
    rlpipe.evaluate(job, episodes=2, video="film.gif")
    assert Path("film.gif").stat().st_size > 1000
    assert not rlpipe.check_env(TICTACTOE, seconds=0.3).errors and not rlpipe.diagnose(job).findings

    policy, env = rlpipe.load_policy(job), tictactoe_v3.env()
    graph = onnxruntime.InferenceSession(rlpipe.export(job, "policy.onnx"))
    env.reset()
    for _ in range(4):
        obs = env.last()[0]
        (exported,) = graph.run(None, {f"obs.{key}": value[None] for key, value in obs.items()})
        assert exported[0] == policy.act(obs)
        env.step(exported[0])


def test_a_person_plays_connect_four_against_a_run(monkeypatch, capsys):
    trained = rlpipe.train(settings("ppo", {"env.env_id": CONNECT_FOUR}), steps=16)
    answers = iter(["x", *"1234567" * 42])
    monkeypatch.setattr("builtins.input", lambda prompt: next(answers))
    monkeypatch.setattr("sys.argv", ["connect_four.py", str(trained.path), "second"])
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / "connect_four.py"), run_name="__main__")
    shown = capsys.readouterr().out
    assert "Choose one of 1, 2" in shown and ("You win." in shown) + ("You lose." in shown) + ("A draw." in shown) == 1


def test_a_resume_keeps_the_best_rating_though_its_evaluation_has_changed():
    before = rlpipe.train(settings("ppo", NIM), steps=16)
    rating = before.summary["best_eval_info"]["rating"]
    after = rlpipe.resume(before, overrides={"games.evaluate_against": timid})
    assert after.summary["best_eval_info"]["rating"] == rating


def test_weights_that_reach_the_stop_value_are_best_whatever_their_rating():
    cfg, policy = build("ppo", {**NIM, "env.stop_value": 0.5})
    results = iter([(0, 300), (0.5, 100)])

    def evaluate(ctx):
        mean, rating = next(results)
        ctx.eval_output = Evaluation([mean], [1], 0, 1 + ctx.total_step, policy.weights(), {"rating": rating})

    run(evaluate, saver := mw.CkptSaver(cfg, policy), steps=2)
    assert saver.summary_fields["best_eval_return"] == 0.5


def test_a_game_that_is_decided_after_many_small_costs_is_competitive():
    class Duel(Pennies):
        def step(self, actions):
            self.round += 1
            lead = actions["blue_0"] - 1 if self.round == 60 else 0
            self.agents = self.agents if self.round < 60 else []
            rewards = {agent: (lead if agent == "blue_0" else -lead) - 0.001 for agent in actions}
            return dict.fromkeys(actions, 0), rewards, dict.fromkeys(actions, not self.agents), {}, {}

    assert compile_config(settings("ippo", {"env.env_id": Duel})).games.competitive is True


def test_a_flattened_board_is_exported_to_c_and_another_layout_is_named():
    flat = rlpipe.train(settings("ppo", {"env.env_id": TICTACTOE}), steps=16)
    assert "policy_act" in rlpipe.export(flat, "policy.c").read_text()
    with pytest.raises(UsageError, match=r"has env\.channel_axis none, but tictactoe_v3 has last"):
        rlpipe.evaluate(zero, env=TICTACTOE, against=flat, overrides={"env.channel_axis": "last"})


def test_trust_reaches_a_run_that_is_named_as_an_opponent_in_every_process():
    assert pickle.loads(pickle.dumps(compile_config(settings(), trust=True))).is_trusted
    assert not compile_config(settings()).is_trusted
    with patch("rlpipe.config.opponents.read_policy", wraps=read_policy) as reader:
        nim = rlpipe.train(settings("ppo", NIM), steps=8)
        rlpipe.train(
            settings("ppo", {**NIM, "games.opponents": nim, "games.evaluate_against": nim}), steps=8, trust=True
        )
    assert [call.kwargs["trust"] for call in reader.call_args_list] == [True, True]
