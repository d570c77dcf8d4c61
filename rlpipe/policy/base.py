"""The base class of every algorithm, so that an algorithm's own file holds only its settings and its maths."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, ClassVar, Generic, Self, TypeVar, get_args

import numpy as np
import torch
from torch import Tensor, nn

from rlpipe.compute.backend import Compute
from rlpipe.compute.settings import ComputeOptions
from rlpipe.compute.tensors import to_tensors
from rlpipe.compute.threads import torch_threads
from rlpipe.compute.update import Metrics
from rlpipe.data.batch import Batch, to_arrays
from rlpipe.envs.spaces.actions import ActionKind
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.functional.returns import td_target
from rlpipe.model.base import WITHOUT_MEMORY
from rlpipe.model.memory import Memory, PreviousStep, arrange_state, with_previous_step
from rlpipe.model.qac import without_unused_value
from rlpipe.policy.acting import Acting
from rlpipe.policy.actor import Actor
from rlpipe.policy.batches import agreed, end_to_end, valid_rows
from rlpipe.policy.live import LiveSettings
from rlpipe.policy.memory import transitions, with_states
from rlpipe.policy.observations import ObservationStatistics
from rlpipe.policy.rewards import RewardScale
from rlpipe.policy.settings import PolicySettings, SequenceSettings
from rlpipe.policy.state import AttributeState
from rlpipe.utils.distributed import get_world_size, totals
from rlpipe.utils.errors import UsageError
from rlpipe.utils.imports import import_name

S = TypeVar("S", bound=PolicySettings)

ALGORITHMS: dict[str, type["Policy[Any]"]] = {}
"""The registry of policy classes, keyed by each of their `names`. The newest class with a name has it."""


class Policy(ABC, Generic[S]):
    """The base class of an RL algorithm.

    A subclass defines `build` and `learn`, and either sets `acting` or defines `explore` and `greedy`.

    `cfg` is the config's `policy` section. `model` is any `nn.Module` that follows the algorithm's protocol;
    left out, it is `Model(**cfg.model)`.
    """

    names: ClassVar[tuple[str, ...]] = ()
    """Short names that select this class in `policy.type`, as an alternative to `module:Class`."""
    Settings: ClassVar[type[PolicySettings]] = PolicySettings
    """The schema of the `policy` section."""
    Model: ClassVar[type[nn.Module]]
    """The default network."""
    acting: Acting = Acting()
    """How it acts, such as `EpsilonGreedy()`: the default `explore`, `greedy`, `inspect` and `output_problem`."""
    on_policy: ClassVar[bool] = False
    """Whether the algorithm is on-policy: it learns from each fresh rollout, not from a replay buffer."""
    recipe: ClassVar[str | Callable[..., Any] | None] = None
    """Its training loop: a recipe, or the name of one. Left out, it follows from `on_policy` and the settings."""
    action_kinds: ClassVar[tuple[str, ...]] = get_args(ActionKind)
    """The supported action spaces: `discrete`, `multi_discrete`, `continuous`, `hybrid`, or `team` (multi-agent)."""
    sees_state: ClassVar[bool] = False
    """Whether the rollouts of a multi-agent env should have its global state, as `obs.state`."""
    discrete_form: ClassVar[str | None] = None
    """The `policy.type` to use instead when the config's actions are discrete."""
    explores_with: ClassVar[tuple[str, ...]] = ()
    """The entries of `ctx.collect_kwargs` that `explore` needs."""
    views: ClassVar[tuple[str, ...]] = ()
    """The names of the buffer views that it learns from, if it takes several."""
    skips_invalid_rows: ClassVar[bool] = False
    """Whether `learn` leaves out a rollout's rows that are not `valid`. If not, it gets the others as `[rows, 1]`."""
    supports_memory: ClassVar[bool] = False
    """Whether `learn` handles a recurrent model. From replay it then gets sequences, and calls `recall` on them."""
    static_graph: ClassVar[bool] = False
    """Whether `learn` freezes, hooks and replaces no layer, so that checks can be cheaper. It is not inherited."""
    fixed_settings: tuple[str, ...] = ()
    """Settings that only `build` reads, such as `learn.alpha`. Changing one during a run is an error."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "learn" in vars(cls) and "skips_invalid_rows" not in vars(cls):  # a new `learn` must opt in again
            cls.skips_invalid_rows = False
        cls.static_graph = vars(cls).get("static_graph", False)
        for name in vars(cls).get("names", ()):
            ALGORITHMS[name.lower()] = cls

    def __init__(self, cfg: Mapping[str, Any] | None = None, model: nn.Module | None = None) -> None:
        own = set(vars(self))  # what a subclass has set before calling this
        settings: Any = self.Settings.parse(cfg, "policy")
        self.settings: S = settings
        """The validated `policy` section of the config."""
        _check_type(self, settings.type)
        if model is None:
            model = _default_model(self)
        if not isinstance(model, nn.Module):
            raise UsageError(f"model must be an instance of torch.nn.Module, not {model!r}")
        self.model = model
        """The network. Only its weights go to collectors and weights files."""
        options = ComputeOptions(*(getattr(settings, name) for name in ComputeOptions._fields))
        self.compute_backend = Compute(model, options, settings.learn.batch_size)
        self.device = self.compute_backend.device
        """The torch device of the model."""
        self.live_settings = LiveSettings(settings, cfg)
        self.reward_scale = RewardScale(settings, self.device)
        """Call it on rewards to normalise them. Without `reward_norm` it returns them unchanged."""
        self.observation_statistics = ObservationStatistics(self.compute_backend)
        self.remaining = 1.0
        """The fraction of the step budget that is left, for schedules."""
        self.state_size = arrange_state(model) if self.supports_memory else 0
        """The size of a recurrent policy's hidden state, or 0."""
        self.learns_from_sequences = bool(self.state_size) and not self.on_policy
        """Whether replay is to give it sequences."""
        self.rnn_inputs = {name for each in self._previous_steps() for name in each.inputs}
        """What its memory reads of the previous step, of `action` and `reward`."""
        _check_memory(self)
        self.acting_copies: dict[int, Self] = {}
        """Copies that act in this policy's place on other threads, by thread id, so that it can learn meanwhile."""
        self.snapshot_state = AttributeState(self, not_state={*vars(self), "snapshot_state", "fixed_settings"} - own)
        self.compute_backend.activating(self.build)
        _check_acting(self)
        self.snapshot_state.move_to(self.device)
        self.compute_backend.check_groups([group.params for group in settings.learn.param_groups])

    # What an algorithm defines.

    @abstractmethod
    def build(self) -> None:
        """Create the update steps, target networks and other state as attributes, which snapshots then save."""

    def explore(self, inputs: Batch, generator: torch.Generator) -> dict[str, Tensor]:
        """Return an exploratory `action` for `inputs.obs`, and any fields to record. `inputs` has `explores_with`."""
        return self.acting.explore(self, inputs, generator)

    def greedy(self, inputs: Batch) -> dict[str, Tensor]:
        """Return the greedy (evaluation) `action` for `inputs.obs`, respecting any `inputs.action_mask`."""
        return self.acting.greedy(self, inputs)

    @abstractmethod
    def learn(self, data: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        """Learn from `ctx.train_data`, as tensors, and yield the metrics of each gradient update."""

    def output_problem(self, inputs: Batch, env: EnvDescription) -> str | None:
        """Return what is wrong with the model's output for `inputs`, or None."""
        return self.acting.output_problem(self, inputs, env)

    def inspect(self, inputs: Batch) -> dict[str, Tensor]:
        """Return diagnostics for a loaded policy's `inspect`: those of `acting`, and any state `value`."""
        outputs = self.acting.inspect(self, inputs)
        if state_value := getattr(self, "state_value", None):
            outputs["value"] = state_value(inputs)
        return outputs

    def start_from(self, weights: Mapping[str, Tensor]) -> None:
        """Load pretrained weights, for `init_from`, and copy them to the target networks."""
        self.model.load_state_dict(without_unused_value(weights, self.model))
        self.sync_targets()

    # What an algorithm may call.

    def bootstrap(self, batch: Batch, next_value: Tensor) -> Tensor:
        """The TD target of a replay batch: `reward + gamma^n * next_value`, or the reward alone after termination.

        `next_value` is `[batch]` or `[batch, n]`. This applies `nstep`, `learn.ignore_done` and `reward_norm`.
        """
        discount = batch.discount if "discount" in batch else self.settings.gamma
        if not self.settings.learn.ignore_done:
            discount = discount * ~batch.terminated
        return td_target(self.reward_scale(batch.reward), discount, next_value)

    def separate_networks(self, *names: str, protocol: str | None = None) -> list[nn.Module]:
        """Return the named submodules, after checking that they share no parameter, so each can have an optimiser."""
        children = dict(self.model.named_children())
        algorithm, both = algorithm_name(type(self)).upper(), " and ".join(names)
        if not children.keys() >= set(names):
            advice = f"; see rlpipe.model.{protocol}" if protocol else ""
            raise UsageError(f"{algorithm}'s model needs submodules {both}{advice}")
        parameters = [parameter for name in names for parameter in children[name].parameters()]
        if len(set(parameters)) < len(parameters):
            raise UsageError(f"{algorithm}'s {both} share parameters; give each its own encoder")
        return [children[name] for name in names]

    # What middleware use.

    @property
    def collect_mode(self) -> Actor:
        """The actor that collectors call. It runs `explore`."""
        return Actor(self, self._explore_no_grad, explores=True)

    @property
    def eval_mode(self) -> Actor:
        """The actor that evaluators call. It runs `greedy`."""
        return Actor(self, self._greedy_no_grad, explores=False)

    @property
    def learn_mode(self) -> Self:
        """The policy itself, under the name that DI-engine's scripts pass to trainers."""
        return self

    def state_after(self, next_state: Any, action: Any, reward: Any) -> Any:
        """The state for the next observation of an episode, from the `next_state` that acting gave and the step."""
        return with_previous_step(next_state, action, reward) if self.rnn_inputs else next_state

    def learning(self) -> AbstractContextManager[None]:
        """A context for one iteration's calls of `train_on`. With `static_graph`, layers are checked once in it."""
        return self.compute_backend.frozen() if self.static_graph else nullcontext()

    def train_on(self, data: Batch, rng: np.random.Generator, remaining: float | None = None) -> list[Metrics]:
        """Run `learn` on arrays or tensors, and return each update's metrics. A task keeps `remaining` up to date."""
        if remaining is not None:
            self.remaining = remaining
        self._begin_training()
        tensors = to_tensors(data, self.device)
        if "valid" in data and agreed(not tensors.valid.any()):
            return []
        if "valid" in data and not self.skips_invalid_rows:
            tensors = end_to_end(tensors) if tensors.valid.ndim == 2 else valid_rows(tensors)
        return self._train(data, tensors, lambda: _run_learn(self, rng, tensors))

    def train_on_each(self, data: Batch, count: int, rng: np.random.Generator) -> list[Metrics]:
        """`train_on` each of `count` batches from replay, which lie end to end in `data`.

        With `static_graph`, and inside `learning()`, all of that is one compiled call, and the metrics are NumPy's.
        """
        compute, size = self.compute_backend, len(data) // count
        is_plain = not self.views and "valid" not in data and type(self).train_on is Policy.train_on
        if not (is_plain and compute.repeats_updates):
            batches = [data] if count == 1 else [data[at : at + size] for at in range(0, len(data), size)]
            return [metrics for batch in batches for metrics in self.train_on(batch, rng)]
        self._begin_training()
        stacked = to_arrays(data).map(lambda field: field.reshape(count, size, *field.shape[1:]))
        learn = partial(_run_learn, self, rng)
        return self._train(
            data, data, lambda: list(compute.update_on_each(learn, stacked, count, rng, as_tensors=False))
        )

    def hide_observations(self) -> None:
        """Have each observation normaliser give zeros until it has statistics. A trainer calls this at its start."""
        self.observation_statistics.hide_until_observed()

    def observe(self, trajectories: Batch) -> None:
        """Update the model's observation normalisers with fresh experience."""
        self.observation_statistics.observe(trajectories)
        if "reward" in self.rnn_inputs:
            largest = totals(float(abs(trajectories.reward).max()))[0] / get_world_size()
            for layer in self._previous_steps():
                layer.observe_reward(largest)

    def observe_training_data(self, data: Batch) -> None:
        """Update the observation normalisers before learning from `data`, if `observe` has not been called yet."""
        self.observation_statistics.observe_training_data(data[self.views[0]] if self.views else data)

    def sync_targets(self) -> None:
        """Copy each online network to its target network."""
        for target in self.compute_backend.targets:
            target.copy_source()

    def weights(self) -> dict[str, Tensor]:
        """A copy of the model's state, which is all that acting needs."""
        state = self.model.state_dict()
        return {name: t.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, t in state.items()}

    def state_dict(self) -> dict[str, Any]:
        """Return the full training state: networks, optimisers, target networks and other attributes."""
        return self.snapshot_state.gather()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the training state that `state_dict` returned."""
        self.snapshot_state.restore(state, self.device)

    def follow_state(self, source: Self, seen: dict[str, bytes]) -> None:
        """Sync this copy with `source`. `seen` holds the source's data at the last sync."""
        self.remaining = source.remaining
        self.snapshot_state.follow(source.snapshot_state, seen, self.device)

    def check_savable(self) -> None:
        """Raise now if a snapshot could not save this policy's state."""
        self.snapshot_state.check(self.compute_backend.steps)

    def _previous_steps(self) -> list[PreviousStep]:
        return [each for each in self.compute_backend.layers if isinstance(each, PreviousStep)]

    def _begin_training(self) -> None:
        compute = self.compute_backend
        compute.schedule.remaining = self.remaining
        self.snapshot_state.begin()
        compute.check_model(self.model)
        compute.set_training(True)

    def _train(self, data: Batch, rows: Batch, learn: Callable[[], list[Metrics]]) -> list[Metrics]:
        """Call `learn`, which is to learn from `rows`, and pass any new priorities back in `data`."""
        compute = self.compute_backend
        self.observe_training_data(rows)
        if not any(step.steps for step in compute.steps):
            for target in compute.targets:
                target.copy_buffers()  # it was copied before there were statistics
        updates = compute.activating(learn)
        if updates:
            compute.announce()
            for metrics in updates:
                if "td_error" in metrics:
                    data.td_error = to_arrays(metrics.pop("td_error"))
            if self.settings.learn.lr_schedule == "kl":
                compute.schedule.follow_kl(self.settings.learn, updates)
        return updates

    def _explore_no_grad(self, generator: torch.Generator, inputs: Batch) -> dict[str, Tensor]:
        with torch.no_grad():
            return self.explore(inputs, generator)

    def _greedy_no_grad(self, generator: torch.Generator, inputs: Batch) -> dict[str, Tensor]:
        with torch.no_grad():
            return self.greedy(inputs)


def _run_learn(policy: Policy[Any], rng: np.random.Generator, data: Batch) -> list[Metrics]:
    if policy.learns_from_sequences:
        if "sequence" not in data:
            raise UsageError("A recurrent policy learns from sequences; call the buffer's sample_sequences first")
        data = with_states(transitions(data), policy.state_size, bool(policy.rnn_inputs))
    updates = policy.learn(data, rng)
    if updates is None or isinstance(updates, Mapping):
        raise UsageError(f"{type(policy).__name__}.learn must yield the metrics of each update, not return them")
    return list(updates)


def _default_model(policy: Policy[Any]) -> nn.Module:
    if not hasattr(policy, "Model"):
        raise UsageError(f"{type(policy).__name__} has no default network; set its Model, or pass model=")
    with torch_threads(1):  # some initialisers round differently with more
        return policy.Model(**policy.settings.model.model_dump())


def _check_type(policy: Policy[Any], name: str | None) -> None:
    if name is None or name.lower() in map(str.lower, policy.names):
        return
    if ":" not in name or not isinstance(policy, import_name(name, "policy.type")):
        raise UsageError(
            f"The config is for {name}, but this is {type(policy).__name__}; change policy.type or the class"
        )


def _check_memory(policy: Policy[Any]) -> None:
    if not policy.supports_memory and any(isinstance(each, Memory) for each in policy.compute_backend.layers):
        raise UsageError(f"{algorithm_name(type(policy))} has no recurrent form; {WITHOUT_MEMORY}")
    if policy.learns_from_sequences and not isinstance(policy.settings.learn, SequenceSettings):
        raise UsageError(f"{type(policy).__name__} samples sequences; derive its learn settings from SequenceSettings")


def _check_acting(policy: Policy[Any]) -> None:
    kind, acting = type(policy), policy.acting
    if not isinstance(acting, Acting):
        raise UsageError(
            f"{kind.__name__}.acting is {acting!r}; make it an instance such as EpsilonGreedy(), or rename it"
        )
    for name in ("explore", "greedy"):
        if getattr(kind, name) is getattr(Policy, name) and getattr(type(acting), name) is getattr(Acting, name):
            raise UsageError(f"{kind.__name__} lacks {name}; define it, or set acting, such as to EpsilonGreedy()")


def algorithm_name(kind: type[Policy[Any]]) -> str:
    """The algorithm's name in messages."""
    return str(next(iter(vars(kind).get("names", ())), kind.__name__))


def policy_of(mode: object) -> Policy[Any]:
    """The policy behind `policy.collect_mode`, `policy.eval_mode` or `policy.learn_mode`."""
    policy = mode.policy if isinstance(mode, Actor) else mode
    if not isinstance(policy, Policy):
        raise UsageError(
            f"Expected a policy or its collect_mode, eval_mode or learn_mode, but got {type(mode).__name__}"
        )
    return policy
