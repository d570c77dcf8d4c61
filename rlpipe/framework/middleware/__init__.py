"""The bundled middleware, and the decorator that declares your own."""

from rlpipe.framework.hooks import middleware
from rlpipe.framework.middleware.advantage import gae_estimator
from rlpipe.framework.middleware.checkpoint import CkptSaver
from rlpipe.framework.middleware.collector import EpisodeCollector, StepCollector
from rlpipe.framework.middleware.dataset import dataset_loader
from rlpipe.framework.middleware.ding import (
    ddp_termination_checker,
    final_ctx_saver,
    model_exchanger,
    nstep_reward_enhancer,
    trainer,
)
from rlpipe.framework.middleware.evaluator import interaction_evaluator
from rlpipe.framework.middleware.exchange import ContextExchanger, ModelExchanger
from rlpipe.framework.middleware.exploration import eps_greedy_handler
from rlpipe.framework.middleware.health import health_checker
from rlpipe.framework.middleware.imitation import critic_warmup, expert_labeler
from rlpipe.framework.middleware.lagrange import lagrange_penalty
from rlpipe.framework.middleware.learner import OffPolicyLearner, multistep_trainer
from rlpipe.framework.middleware.logger import online_logger
from rlpipe.framework.middleware.rating import elo_rater
from rlpipe.framework.middleware.replay import data_pusher, offpolicy_data_fetcher
from rlpipe.framework.middleware.rewards import RewardModel, reward_estimator, reward_trainer
from rlpipe.framework.middleware.sampling import hindsight_relabeler, priority_sampler, sampling_rules, sequence_sampler
from rlpipe.framework.middleware.self_play import SelfPlayCollector
from rlpipe.framework.middleware.termination import termination_checker
from rlpipe.framework.overlap import Overlap
from rlpipe.policy.hindsight import HindsightReplay

__all__ = [
    "CkptSaver",
    "ContextExchanger",
    "EpisodeCollector",
    "HindsightReplay",
    "ModelExchanger",
    "OffPolicyLearner",
    "Overlap",
    "RewardModel",
    "SelfPlayCollector",
    "StepCollector",
    "critic_warmup",
    "data_pusher",
    "dataset_loader",
    "ddp_termination_checker",
    "elo_rater",
    "eps_greedy_handler",
    "expert_labeler",
    "final_ctx_saver",
    "gae_estimator",
    "health_checker",
    "hindsight_relabeler",
    "interaction_evaluator",
    "lagrange_penalty",
    "middleware",
    "model_exchanger",
    "multistep_trainer",
    "nstep_reward_enhancer",
    "offpolicy_data_fetcher",
    "online_logger",
    "priority_sampler",
    "reward_estimator",
    "reward_trainer",
    "sampling_rules",
    "sequence_sampler",
    "termination_checker",
    "trainer",
]
