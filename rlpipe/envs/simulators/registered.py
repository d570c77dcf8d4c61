"""Recognise and make the ids that Isaac Lab and ManiSkill register with Gymnasium."""

import importlib
import os
from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from rlpipe.envs.settings import EnvSettings
from rlpipe.utils.command import launched_rank
from rlpipe.utils.errors import UsageError


def is_isaac_lab_id(settings: EnvSettings) -> bool:
    spec = _spec(settings)
    return spec is not None and "env_cfg_entry_point" in spec.kwargs


def is_mani_skill_id(settings: EnvSettings) -> bool:
    """Whether it is such an id, unless `env.wrappers` turns it into a single env."""
    entry = getattr(_spec(settings), "entry_point", None)
    module = getattr(getattr(entry, "func", None), "__module__", "")
    return module.startswith("mani_skill.") and not any("CPUGymWrapper" in name for name in settings.named_code)


def make_registered(settings: EnvSettings, count: int) -> Any:
    """Make `count` envs of an id of either simulator."""
    spec, kwargs = _spec(settings), dict(settings.kwargs)
    assert spec is not None
    if "num_envs" in kwargs:
        raise UsageError(f"env.kwargs has num_envs; for {spec.id}, set env.collector_env_num in its place")
    if is_mani_skill_id(settings):
        return gymnasium.make(spec.id, num_envs=count, **kwargs)
    device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    cfg = importlib.import_module("isaaclab_tasks.utils").parse_env_cfg(spec.id, device=device, num_envs=count)
    if cfg.seed is None:  # it draws the scene, which a resume and an evaluation should find again
        cfg.seed = launched_rank()
    if hasattr(cfg, "compute_final_obs"):
        cfg.compute_final_obs = True
    _assign(cfg, kwargs, "env.kwargs")
    return gymnasium.make(spec.id, cfg=cfg)


def _spec(settings: EnvSettings) -> EnvSpec | None:
    return gymnasium.registry.get((settings.env_id or "").rpartition(":")[2])


def _assign(cfg: Any, values: Mapping[str, Any], path: str) -> None:
    """Set fields of Isaac Lab's nested config. Its envs would ignore them as keyword arguments."""
    fields = cfg if isinstance(cfg, dict) else getattr(cfg, "__dict__", {})
    for name, value in values.items():
        if name not in fields:
            raise UsageError(f"{path}.{name} is not in the task's config, which has {', '.join(fields) or 'no fields'}")
        if isinstance(value, Mapping):
            _assign(fields[name], value, f"{path}.{name}")
        else:
            fields[name] = tuple(value) if isinstance(value, list) and isinstance(fields[name], tuple) else value
