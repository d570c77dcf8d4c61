"""What every algorithm shares, so that its own file holds only its settings and its maths."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Generic, Self, TypeVar, get_args

import numpy as np
import torch
from torch import Tensor, nn

from rlpipe.compute.capture.tapes import Tapes
from rlpipe.compute.tensors import network_input, to_tensors
from rlpipe.compute.update import Metrics, UpdateStep
from rlpipe.data.batch import Batch, leaves
from rlpipe.envs.spaces.actions import ActionKind
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.model.base import BundledModel
from rlpipe.model.normalizer import ObservationNormalizer
from rlpipe.policy.actor import Actor
from rlpipe.policy.rewards import RewardScale
from rlpipe.policy.settings import PolicySettings
from rlpipe.utils.errors import UsageError

log = logging.getLogger(__name__)

S = TypeVar("S", bound=PolicySettings)

_ALGORITHMS: dict[str, type["Policy[Any]"]] = {}


def algorithm(name: object) -> type["Policy[Any]"]:
    """The policy class that `policy.type` names."""
    key = str(name).lower()
    if key not in _ALGORITHMS:
        found = "policy.type is missing" if name is None else f"There is no algorithm {name!r}"
        raise UsageError(f"{found}; choose from {', '.join(sorted(_ALGORITHMS))}, or import the module that defines it")
    return _ALGORITHMS[key]


class Policy(ABC, Generic[S]):
    """An algorithm: how it acts, and how it learns.

    `cfg` is the config's `policy` section. `model` is any `nn.Module` that follows the algorithm's protocol;
    left out, the bundled one is built from `cfg.model`.
    """

    names: ClassVar[tuple[str, ...]]
    """What `policy.type` may call it. Declaring them registers the class."""
    Settings: ClassVar[type[PolicySettings]]
    Model: ClassVar[type[BundledModel[Any]]]
    on_policy: ClassVar[bool] = False
    """Whether it learns from each fresh rollout, rather than from replay."""
    action_kinds: ClassVar[tuple[str, ...]] = get_args(ActionKind)
    explores_with: ClassVar[tuple[str, ...]] = ()
    """The entries of `ctx.collect_kwargs` that `explore` needs."""
    views: ClassVar[tuple[str, ...]] = ()
    """The names of the buffer views that it learns from, if it takes several."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        _ALGORITHMS.update(dict.fromkeys(vars(cls).get("names", ()), cls))

    def __init__(self, cfg: Mapping[str, Any] | None = None, model: nn.Module | None = None) -> None:
        settings: Any = self.Settings.parse(cfg, "policy")
        self.settings: S = settings
        if settings.type is not None and settings.type.lower() not in self.names:
            raise UsageError(f"The config is for {settings.type}, but this is {type(self).__name__}; change either")
        if model is not None and not isinstance(model, nn.Module):
            raise UsageError(f"model must be an instance of torch.nn.Module, not {model!r}")
        if settings.cuda and not torch.cuda.is_available():
            log.info("policy.cuda is set, but there is no GPU: learning on the CPU")
        on_gpu = settings.cuda and torch.cuda.is_available()
        self.device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        self.model = (self.Model(**settings.model.model_dump()) if model is None else model).to(self.device)
        self.remaining = 1.0
        """The share of the step budget that is left, for schedules."""
        self.reward_scale = RewardScale(settings.reward_norm, settings.gamma, self.device)
        self.state_size = 0
        """The numbers that it remembers from one step of an episode to the next."""
        self._normalizers = [m for m in self.model.modules() if isinstance(m, ObservationNormalizer)]
        convolves = any(isinstance(module, nn.Conv2d) for module in self.model.modules())
        size = sum(p.numel() for p in self.model.parameters())
        small = not convolves and size < 500_000
        busy = size * settings.learn.batch_size > 2**25
        self.useful_threads = (2 if busy else 1) if small else None
        """The most that an update has enough arithmetic for, or None for any number."""
        self.build()
        # Your own code may keep state in Python, which a tape would freeze in silence. Ours is known not to.
        ours = all(type(each).__module__.startswith(("rlpipe.", "torch.nn.")) for each in (self, *self.model.modules()))
        taped = settings.tape and ours and small and type(self.model) is self.Model and self.device.type == "cpu"
        self.tapes = Tapes(settings.compile, None if ours else self.model) if taped or settings.compile else None
        for update in self._update_steps():
            update.tapes = self.tapes

    # What an algorithm defines.

    @abstractmethod
    def build(self) -> None:
        """Make the update steps and target networks. Attributes with a `state_dict` are saved in snapshots."""

    @abstractmethod
    def explore(self, inputs: Batch, generator: torch.Generator) -> dict[str, Tensor]:
        """The `action` to try for `inputs.obs`, and whatever else to record. `inputs` has `explores_with` too."""

    @abstractmethod
    def greedy(self, inputs: Batch) -> dict[str, Tensor]:
        """The best known `action` for `inputs.obs`, among those that `inputs.action_mask` allows if there is one."""

    @abstractmethod
    def learn(self, data: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        """Learn from `ctx.train_data`, as tensors, and yield the metrics of each gradient update."""

    @abstractmethod
    def output_problem(self, inputs: Batch, env: EnvDescription) -> str | None:
        """What is wrong with the model's output for `inputs`, if it does not follow the protocol or suit `env`."""

    # What middleware use.

    @property
    def collect_mode(self) -> Actor:
        return Actor(self, explores=True)

    @property
    def eval_mode(self) -> Actor:
        return Actor(self, explores=False)

    @property
    def learn_mode(self) -> Self:
        return self

    @property
    def has_schedule(self) -> bool:
        return any(key.endswith("_schedule") and value != "constant" for key, value in self.settings.learn)

    def separate_networks(self, *names: str, protocol: str) -> list[nn.Module]:
        """These submodules of the model, for an algorithm that updates each by itself."""
        children, algorithm, both = dict(self.model.named_children()), self.names[0].upper(), " and ".join(names)
        if not children.keys() >= set(names):
            raise UsageError(f"{algorithm}'s model needs submodules {both}; see rlpipe.model.{protocol}")
        parameters = [parameter for name in names for parameter in children[name].parameters()]
        if len(set(parameters)) < len(parameters):
            raise UsageError(f"{algorithm}'s {both} share parameters; give each its own encoder")
        return [children[name] for name in names]

    def set_training(self, training: bool) -> None:
        if self.model.training != training:
            self.model.train(training)

    def train_on(self, data: Batch, rng: np.random.Generator, remaining: float = 1.0) -> list[Metrics]:
        """Run `learn` on arrays, with the share `remaining` of the step budget left."""
        self.remaining = remaining
        if self.settings.learn.lr_schedule == "linear":
            for update in self._update_steps():
                update.lr_scale = remaining
        self.set_training(True)
        updates = list(self.learn(to_tensors(data, self.device), rng))
        if updates and "td_error" in updates[-1]:
            data.td_error = updates[-1].pop("td_error").numpy(force=True)
        return updates

    def observe(self, trajectories: Batch) -> None:
        """Count fresh experience into the model's running statistics."""
        if self._normalizers:
            obs = network_input(to_tensors(trajectories.select("obs").flatten().obs, self.device))
            for normalizer in self._normalizers:
                normalizer.observe(obs)

    def is_finite(self) -> bool:
        return all(update.is_finite() for update in self._update_steps())

    @classmethod
    def check_action_space(cls, env: EnvDescription) -> None:
        if env.actions.kind not in cls.action_kinds:
            able = sorted({each.names[0] for each in _ALGORITHMS.values() if env.actions.kind in each.action_kinds})
            raise UsageError(
                f"{cls.names[0]} needs {' or '.join(cls.action_kinds)} actions, but {env.name} takes "
                f"{env.action_space}; use one of {', '.join(able)}"
            )

    def check_env(self, env: EnvDescription) -> None:
        """Refuse an env that this algorithm or this model cannot act in."""
        self.check_action_space(env)
        if isinstance(self.model, BundledModel):
            self.model.settings.check_env(env)
        self.set_training(False)
        inputs = Batch(obs=env.observations.zeros(2), **self.eval_mode.first_memory(2))
        try:
            with torch.no_grad():
                problem = self.output_problem(to_tensors(inputs, self.device), env)
        except Exception as error:
            problem = f"it raised {error!r}"
        if problem:
            raise UsageError(
                f"The model {type(self.model).__name__} does not suit {env.name}: "
                f"given observations of shape {' and '.join(str(list(x.shape)) for _, x in leaves(inputs.obs))}, "
                f"{problem}"
            )

    def weights(self) -> dict[str, Tensor]:
        """A copy of all that acting needs."""
        state = self.model.state_dict()
        return {name: t.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, t in state.items()}

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in vars(self).items() if hasattr(part, "state_dict")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, saved in state.items():
            getattr(self, name).load_state_dict(saved)

    def _update_steps(self) -> list[UpdateStep]:
        return [part for part in vars(self).values() if isinstance(part, UpdateStep)]


def policy_of(half: object) -> Policy[Any]:
    """The policy behind `policy.collect_mode`, `policy.eval_mode` or `policy.learn_mode`."""
    policy = half.policy if isinstance(half, Actor) else half
    if not isinstance(policy, Policy):
        raise UsageError(
            f"Expected a policy or its collect_mode, eval_mode or learn_mode, but got {type(half).__name__}"
        )
    return policy
