"""Seed EnvPool, which takes a seed only when it is made and ignores that of `reset`."""

from collections.abc import Callable
from typing import Any

from rlpipe.envs.callables import takes

_DEFAULT_SEED = 42


def is_envpool(env: Any) -> bool:
    return hasattr(env.unwrapped, "all_env_ids")


def seeded_pool(env_fn: Callable[..., Any], count: int, seed: int) -> Any:
    """Make a pool of `count` envs from `seed`. One whose function has chosen a seed of its own keeps that."""
    env = env_fn(count, seed=seed) if takes(env_fn, "seed") else env_fn(count)
    pool = env.unwrapped
    if getattr(pool, "config", {}).get("seed") != _DEFAULT_SEED:
        return env
    seeded = type(pool)(type(pool.spec)(pool.spec.config._replace(seed=seed)))
    pool.close()
    if env is pool:
        return seeded
    wrapper = env
    while wrapper.env is not pool:
        wrapper = wrapper.env
    wrapper.env = seeded
    return env
