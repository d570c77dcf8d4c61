"""How many envs a simulator is made with."""

import sys

from rlpipe.envs.callables import FactoryId, takes
from rlpipe.envs.settings import EnvSettings
from rlpipe.envs.simulators import kept
from rlpipe.envs.simulators.registered import is_isaac_lab_id, is_mani_skill_id


def simulator_size(settings: EnvSettings, count: int) -> int:
    """The size of a vector env of which `count` envs were asked for. It is `count`, unless that is a simulator.

    A function is judged before it is called, by whether the simulator's package has been imported.
    """
    if found := kept.shared(settings):
        if settings.is_train and not found.has_own_size and count != found.simulator.num_envs:
            kept.refuse_second_isaac_lab(f"{count} envs, or leave env.collector_env_num as it was")
        return found.simulator.num_envs
    is_function = isinstance(settings.env_id, FactoryId) and takes(settings.env_id.factory, "num_envs")
    if is_isaac_lab_id(settings) or (is_function and "isaaclab" in sys.modules):
        return count if settings.is_train else settings.collector_env_num  # training may follow, in the same env
    if is_mani_skill_id(settings) or (is_function and "mani_skill" in sys.modules):
        # One env runs on PhysX for the CPU, and more on PhysX for the GPU. A process cannot use both.
        if settings.collector_env_num == 1 or "cpu" in settings.kwargs.get("sim_backend", ""):
            return count if settings.is_train else 1
        return max(count, 2)
    return count
