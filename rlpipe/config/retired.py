"""Env ids that Gymnasium no longer runs."""

import re

import gymnasium

_FIRST_MUJOCO = 4  # earlier versions are still registered, but need the abandoned mujoco-py


def successor(env_id: str) -> str | None:
    """The newest version of `env_id`, if Gymnasium has retired that one."""
    parts = re.fullmatch(r"([\w.-]+)-v([0-9]{1,9})", env_id)
    if parts is None:
        return None
    name, version = parts[1], int(parts[2])
    specs = [spec for spec in gymnasium.registry.values() if spec.name == name and spec.namespace is None]
    newest = max(specs, key=lambda spec: spec.version or 0, default=None)
    if newest is None or version >= (newest.version or 0):
        return None
    needs_mujoco_py = str(newest.entry_point).startswith("gymnasium.envs.mujoco") and version < _FIRST_MUJOCO
    return newest.id if needs_mujoco_py or env_id not in gymnasium.registry else None
