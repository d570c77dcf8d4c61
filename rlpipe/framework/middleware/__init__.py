"""The bundled middleware, and the decorator that declares your own."""

from typing import TYPE_CHECKING

from rlpipe.framework.middleware.advantage import gae_estimator
from rlpipe.framework.middleware.checkpoint import CkptSaver
from rlpipe.framework.middleware.collector import EpisodeCollector, StepCollector
from rlpipe.framework.middleware.dataset import dataset_loader
from rlpipe.framework.middleware.evaluator import interaction_evaluator
from rlpipe.framework.middleware.exchange import ContextExchanger, ModelExchanger, model_exchanger
from rlpipe.framework.middleware.exploration import eps_greedy_handler
from rlpipe.framework.middleware.hindsight import HindsightReplay
from rlpipe.framework.middleware.learner import OffPolicyLearner, multistep_trainer, trainer
from rlpipe.framework.middleware.logger import online_logger
from rlpipe.framework.middleware.replay import data_pusher, offpolicy_data_fetcher
from rlpipe.framework.middleware.rewards import RewardModel, reward_estimator
from rlpipe.framework.middleware.termination import ddp_termination_checker, termination_checker
from rlpipe.framework.scheduler import middleware
from rlpipe.utils.lazy import lazy_exports

if TYPE_CHECKING:
    from rlpipe.ding.middleware import final_ctx_saver, nstep_reward_enhancer

__all__ = [
    "CkptSaver",
    "ContextExchanger",
    "EpisodeCollector",
    "HindsightReplay",
    "ModelExchanger",
    "OffPolicyLearner",
    "RewardModel",
    "StepCollector",
    "data_pusher",
    "dataset_loader",
    "ddp_termination_checker",
    "eps_greedy_handler",
    "final_ctx_saver",
    "gae_estimator",
    "interaction_evaluator",
    "middleware",
    "model_exchanger",
    "multistep_trainer",
    "nstep_reward_enhancer",
    "offpolicy_data_fetcher",
    "online_logger",
    "reward_estimator",
    "termination_checker",
    "trainer",
]
__getattr__ = lazy_exports(__name__, {"rlpipe.ding.middleware": ["final_ctx_saver", "nstep_reward_enhancer"]})
