"""Recipes: functions from a config and a policy to the list of middleware that trains it."""

from rlpipe.recipes.assembly import pipeline
from rlpipe.recipes.dagger import dagger
from rlpipe.recipes.off_policy import off_policy
from rlpipe.recipes.offline import offline
from rlpipe.recipes.on_policy import on_policy
from rlpipe.recipes.parts import collection, evaluation, replay_learning

__all__ = ["collection", "dagger", "evaluation", "off_policy", "offline", "on_policy", "pipeline", "replay_learning"]
