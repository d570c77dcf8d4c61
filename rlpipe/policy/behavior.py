"""A model of the behaviour policy, which tells an offline algorithm how far its critics can be trusted."""

import copy
from typing import Annotated, Any

from torch import Tensor, nn

from rlpipe.compute.tensors import network_input
from rlpipe.compute.update import Metrics, UpdateStep
from rlpipe.data.batch import Batch
from rlpipe.model.normalizer import ObservationNormalizer
from rlpipe.policy.settings import OfflineLearnSettings, TwinCriticLearnSettings
from rlpipe.utils.settings import Fraction, Rule

_UNIFORM_VARIANCE = 1 / 3  # of random actions from -1 to 1


class BehaviorLearnSettings(OfflineLearnSettings, TwinCriticLearnSettings):
    """`policy.learn` of an offline algorithm whose actor weighs Q-values against behaviour cloning."""

    target_theta: Fraction = 0.02
    scale_by_variance: Annotated[bool, Rule.FIXED] = True
    """Scale Q in the actor's loss by how much a state's recorded actions vary: from 0 (one action) to 1 (random)."""


class BehaviorModel:
    """A copy of `actor` that only clones the recorded actions. Its squared error estimates their variance in a state.

    Where each state has one action, nothing teaches a critic how the value depends on the action. An actor that
    follows such a critic follows noise, so it should clone instead.
    """

    def __init__(self, actor: nn.Module, learn: BehaviorLearnSettings) -> None:
        shared = {id(layer): layer for layer in actor.modules() if isinstance(layer, ObservationNormalizer)}
        self._network = copy.deepcopy(actor, shared)
        self._update = UpdateStep(self._network, learn, "learning_rate_policy")

    def fit(self, data: Batch) -> Metrics:
        """Take one update on `data`. Return its `action_variance`, and `q_scale`, the factor for an actor's Q term.

        Both are 1 for uniform random actions. The factor is the square, because the copy's own error of fit, which is
        largest early in a run, counts as variance too.
        """
        metrics = self._update(self._loss, data.select("obs", "action"))
        return {name: metrics[name] for name in ("action_variance", "q_scale")}

    def state_dict(self) -> dict[str, Any]:
        """Return the weights and the optimiser's state."""
        return {"network": self._network.state_dict(), "update": self._update.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self._network.load_state_dict(state["network"])
        self._update.load_state_dict(state["update"])

    def _loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        error = (self._network(network_input(batch.obs)).mean.tanh() - batch.action).square().mean()
        variance = error / _UNIFORM_VARIANCE
        return error, {"action_variance": variance, "q_scale": variance.square()}
