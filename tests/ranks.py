"""What test_ddp.py runs on two ranks, as `torchrun -m tests.ranks FUNCTION`. A failed assertion fails the job."""

import os
import shutil
import signal
import sys
import threading
import time
import zlib
from itertools import product
from pathlib import Path
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch
import torch.distributed as dist

import rlpipe
from rlpipe.config import compile_config, load_config
from rlpipe.data import Batch
from rlpipe.envs import SerialEnvManager
from rlpipe.framework import Task, current_task
from rlpipe.framework import middleware as mw
from rlpipe.model.normalizer import ObservationNormalizer
from rlpipe.policy.registry import algorithm
from rlpipe.recipes import pipeline
from rlpipe.utils import DistContext, get_rank, get_world_size, set_pkg_seed
from rlpipe.utils.distributed import from_rank_zero, heartbeat, sum_over_ranks
from tests.kit import build, counters, run, same_weights, settings
from tests.toys import Counter

TIMEOUT = 3


def on_each_rank(value):
    values = [None] * get_world_size()
    dist.all_gather_object(values, value)
    return values


def alike(policy):
    return same_weights(*on_each_rank(policy.weights()))


def transitions(steps, envs):
    """A rollout that serves PPO as it is, and DQN once flat. The envs' advantages differ in mean and spread."""
    rng, shape = np.random.default_rng(0), (steps, envs)
    data = Batch({name: rng.normal(size=(*shape, 1)) for name in ("obs", "next_obs")})
    data.action, data.terminated = rng.integers(2, size=shape), rng.random(shape) < 0.2
    data.reward, data.log_prob = rng.normal(size=shape), np.log(rng.uniform(0.4, 0.6, shape))
    data.advantage, data.value_target = rng.normal(np.arange(envs), 1 + np.arange(envs), (2, *shape))
    return data


def learned(algo, compiles, data, rows):
    """The weights and gradient norms after three updates, each on all of `data`."""
    overrides = {"policy.learn.batch_size": rows, "policy.learn.learning_rate": 0.01, "policy.compile": compiles}
    _, policy = build(algo, overrides)
    data = data if policy.on_policy else data.flatten()
    norms = [float(each["grad_norm"]) for _ in range(3) for each in policy.train_on(data, np.random.default_rng(0))]
    assert policy.compute_backend.replays["updating"] == 3 * get_world_size()
    assert all(each.compiled == compiles for each in policy.compute_backend.captures.tables["updating"].values())
    return policy.weights(), norms


def scenarios():
    cfg, policy = build()
    with pytest.raises(rlpipe.UsageError, match=r"with rlpipe.utils.DistContext\(\)"):
        run(*pipeline(cfg, policy))
    assert not Path(cfg.exp_name).exists()
    alone = {algo: learned(algo, False, transitions(8, 4), 32) for algo in ("dqn", "ppo")}

    with DistContext():
        assert (get_rank(), get_world_size()) == (int(os.environ["RANK"]), 2)
        half_a_batch_each_is_the_update_of_the_whole(alone)
        a_kl_limit_that_one_rank_exceeds_stops_both()
        normalisers_hold_the_statistics_of_all_ranks()
        one_rank_ends_the_run_for_both()
        uneven_rollouts_make_the_same_number_of_updates()
        for algo in ("dqn", "ppo", "ppg"):
            ranks_that_were_seeded_apart_learn_the_same_weights(algo, {"env.env_id": "CartPole-v1"})
        sac = {"env.env_id": "Pendulum-v1", "policy.random_collect_size": 8, "policy.priority": True}
        ranks_that_were_seeded_apart_learn_the_same_weights("sac", sac)
        recurrent = {"env.env_id": "CartPole-v1", "policy.model.rnn": "lstm", "policy.learn.sequence_length": 2}
        ranks_that_were_seeded_apart_learn_the_same_weights("ppo", recurrent, "recurrent")
        overlapped = {"env.env_id": "CartPole-v1", "async_mode": True}
        ranks_that_were_seeded_apart_learn_the_same_weights("dqn", overlapped, "overlapped")
        multipliers_and_a_users_reward_model_are_the_same_on_all_ranks()
        an_update_from_replay_takes_one_collective()
        each_env_of_each_rank_starts_elsewhere_and_a_seed_repeats_that()
        pong_gives_different_frames_and_identical_weights()
    assert get_world_size() == 1
    with DistContext(TIMEOUT):
        a_long_evaluation_times_no_one_out()


def half_a_batch_each_is_the_update_of_the_whole(alone):
    half = transitions(8, 4)[:, 2 * get_rank() : 2 * get_rank() + 2]
    for (algo, (weights, norms)), compiles in product(alone.items(), [False, bool(shutil.which("c++"))]):
        our_weights, our_norms = learned(algo, compiles, half, 16)
        assert our_norms == pytest.approx(norms, rel=1e-4)  # Adam alone would hide a sum in place of a mean
        torch.testing.assert_close(our_weights, weights)


def a_kl_limit_that_one_rank_exceeds_stops_both():
    overrides = {"policy.learn.epoch_per_collect": 5, "policy.learn.target_kl": 0.1, "policy.recompute_adv": False}
    for shift, epochs in (0, 5), (2 * get_rank(), 1):
        _, policy = build("ppo", overrides)
        data = transitions(4, 2)
        data.log_prob = np.full((4, 2), np.log(0.5) - shift)  # a new policy is close to uniform
        updates = policy.train_on(data, np.random.default_rng(0))
        assert len(updates) == epochs
        assert (updates[0]["approx_kl"] > 0.1) == bool(shift)


def normalisers_hold_the_statistics_of_all_ranks():
    _, policy = build("ppo", {"policy.model.normalize_obs": True})
    policy.observe(Batch(obs=np.full((4, 2, 1), 10.0 * get_rank())))
    normalizers = [each for each in policy.model.modules() if isinstance(each, ObservationNormalizer)]
    assert [(each.mean.item(), each.var.item(), each.count.item()) for each in normalizers] == [(5, 25, 16)] * 2


def multipliers_and_a_users_reward_model_are_the_same_on_all_ranks():
    limited = {"env.env_id": "tests.experts:Throttle", "policy.constraints": {"fuel": 1}}
    cfg, policy = build("ppo", {**limited, "policy.reward_model": "tests.experts:Offset", "exp_name": "limited"})
    steps = pipeline(cfg, policy)
    (penalty,) = (each for each in steps if isinstance(each, mw.lagrange_penalty))
    model = next(each.shared["reward_model"] for each in steps if isinstance(each, mw.reward_trainer))
    run(lambda ctx: setattr(model, "seen", model.seen + get_rank()), *steps, steps=3)
    ours, theirs = on_each_rank((penalty.multipliers["fuel"], model.seen))
    assert ours == theirs and min(ours) > 0


def one_rank_ends_the_run_for_both():
    def finish(ctx):
        current_task().finish = ctx.total_step == 2 and get_rank() == 1

    assert len(run(finish, steps=10)) == 3


def uneven_rollouts_make_the_same_number_of_updates():
    cfg, policy = build("ppo", {"policy.collect.n_episode": 2})
    collector = mw.EpisodeCollector(cfg, policy.collect_mode, counters(*[10 if get_rank() else 3] * 2))
    (ctx,) = run(collector, mw.gae_estimator(cfg, policy), mw.multistep_trainer(policy))
    assert (ctx.env_step, ctx.env_episode, ctx.train_iter) == (26, 4, 3)
    assert alike(policy)


def ranks_that_were_seeded_apart_learn_the_same_weights(algo, overrides, name=None):
    parent = Path(name or algo)
    overrides = {**overrides, "max_env_step": 160, "exp_name": str(parent / "run"), "policy.reward_norm": True}
    cfg = compile_config(settings(algo, {**overrides, "policy.model.normalize_obs": True}))
    set_pkg_seed(get_rank())
    policy = algorithm(algo)(cfg.policy)
    assert not alike(policy)
    contexts = run(*pipeline(cfg, policy), steps=100)
    assert alike(policy)
    assert algo != "sac" or len(set(on_each_rank(policy.alpha.item()))) == 1
    assert [(ctx.env_step, ctx.train_iter) for ctx in contexts] == [(16 * n, n) for n in range(1, 11)]
    (folder,) = parent.iterdir()
    assert same_weights(rlpipe.load_policy(folder, checkpoint="last").policy.weights(), policy.weights())


def each_env_of_each_rank_starts_elsewhere_and_a_seed_repeats_that():
    def first_observations():
        cfg, policy = build("ppo", {"env.env_id": "CartPole-v1", "env.collector_env_num": 4})
        return np.concatenate(on_each_rank(run(*pipeline(cfg, policy))[0].trajectories.obs[0]))

    first = first_observations()
    assert len(np.unique(first, axis=0)) == 8
    assert np.array_equal(first_observations(), first)


def an_update_from_replay_takes_one_collective():
    def collectives(updates, priority):
        cfg, policy = build("dqn", {"policy.learn.update_per_collect": updates, "policy.priority": priority})
        with patch.object(dist, "all_reduce", wraps=dist.all_reduce) as counted:
            run(*pipeline(cfg, policy), steps=3)
        return counted.call_count

    for priority in (False, True):
        assert collectives(11, priority) - collectives(1, priority) == 3 * 10
    cfg, policy = build(
        "dqn", {"policy.learn.update_per_collect": 3, "policy.other.replay_buffer.max_use": 1 + get_rank()}
    )
    assert run(*pipeline(cfg, policy), steps=3)[-1].train_iter == 3  # rank 0 runs out of rows, and both stop


def pong_gives_different_frames_and_identical_weights():
    overrides = {
        "env.collector_env_num": 1,
        "policy.eval.evaluator.eval_freq": 0,
        "policy.model.encoder_hidden_size_list": [4, 4, 4, 16],
        "policy.collect.n_sample": 16,
        "policy.learn.batch_size": 8,
        "snapshot.enabled": False,
    }
    cfg = compile_config(load_config("pong_ppo_cpu", overrides))
    set_pkg_seed(cfg.seed)
    policy = algorithm("ppo")(cfg.policy)
    before = policy.weights()
    for ctx in run(*pipeline(cfg, policy), steps=3):
        assert len(set(on_each_rank(zlib.crc32(ctx.trajectories.obs.tobytes())))) == 2
    assert alike(policy)
    assert not same_weights(policy.weights(), before)


class Slow(Counter):
    def step(self, action):
        time.sleep(TIMEOUT / 30)
        return super().step(action)


def a_long_evaluation_times_no_one_out():
    cfg, policy = build("ppo", {"env.n_evaluator_episode": 1, "snapshot.enabled": False})
    evaluator = mw.interaction_evaluator(cfg, policy.eval_mode, SerialEnvManager([lambda: Slow(55)]))
    run(*[evaluator] * (get_rank() == 0), mw.StepCollector(cfg, policy.collect_mode, counters(3, 3)))


def mishap(what):
    """Rank 1 does this in its third iteration."""
    with DistContext():  # the ranks may start more than the short timeout apart
        dist.barrier()
    with DistContext(TIMEOUT), Task().start() as task:
        task.use(lambda ctx: what() if (get_rank(), ctx.total_step) == (1, 2) else None)
        task.run()


def rank_1_dies():
    mishap(lambda: os.kill(os.getpid(), signal.SIGKILL))


def rank_1_hangs():
    def wait_for_ever():
        threading.Event().wait()

    mishap(wait_for_ever)


def the_scripts_own_group_takes_no_cpu_tensor():
    """A bare `init_process_group()` makes such a group on a machine with a GPU."""
    dist.init_process_group(*([] if torch.cuda.is_available() else ["cuda:gloo"]))
    assert "cpu" not in dist.get_backend_config()
    cfg, policy = build("ppo", {"policy.device": "auto" if torch.cuda.device_count() > 1 else "cpu"})
    assert run(*pipeline(cfg, policy), steps=3)[-1].env_step == 48
    assert same_weights(from_rank_zero(policy.weights()), policy.weights())
    dist.destroy_process_group()  # or gloo's threads may abort the process as it exits


def rank_1_hangs_in_the_scripts_own_group():
    dist.init_process_group("gloo")
    cfg, policy = build("ppo", {"rank_timeout": TIMEOUT})
    run(*pipeline(cfg, policy), lambda ctx: get_rank() and threading.Event().wait(), steps=9)


def a_gpu_never_finishes_its_collective():
    """NCCL's call has returned, and each rank blocks later, on a result."""
    with DistContext():
        dist.barrier()
    with DistContext(TIMEOUT):
        heartbeat.enqueued = Mock(query=lambda: False, device=-1)
        threading.Event().wait()


def each_rank_has_one_context():
    with DistContext():
        sum_over_ranks(torch.ones(1, device="cuda"))
        (watchdog := threading.Thread(target=lambda: heartbeat.waiting)).start()
        watchdog.join()
        assert [gpu for gpu in range(2) if torch._C._cuda_hasPrimaryContext(gpu)] == [get_rank()]


def one_machine_fails_once():
    def fail(ctx):
        if ctx.env_step == 160 and get_rank() == 1 and not Path("failed").exists():
            Path("failed").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    # One torchrun restarts for the failure, and counts that. The other may do so for its peer's return, and not count.
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(int(Path("failed").exists() and os.environ["RANK"] == "1"))
    changes = {"max_env_step": 320, "snapshot.every_seconds": 0, "rank_timeout": 60}
    rlpipe.train(settings("ppo", changes), out="run", resume=True, middleware=[fail])


def rank_1_never_joins():
    if os.environ["RANK"] == "1":
        threading.Event().wait()
    with DistContext(timeout=1):
        pass


if __name__ == "__main__":
    globals()[sys.argv[1]]()
