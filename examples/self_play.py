"""Self-play in a game whose players act at once.

In Undercut, two players name a number from 1 to 5. Each scores their own, unless one is exactly 1 below the other and
takes both. Against its latest self a player would go round in circles, so half of its games are against earlier ones.
"""

from gymnasium import spaces
from pettingzoo import ParallelEnv

import rlpipe


class Undercut(ParallelEnv):
    possible_agents = ("player", "rival")
    metadata = {"name": "undercut"}  # noqa: RUF012

    def observation_space(self, agent):
        return spaces.Discrete(1)

    def action_space(self, agent):
        return spaces.Discrete(5, start=1)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        mine, theirs = actions["player"], actions["rival"]
        lead = (mine + theirs) * (theirs - mine) if abs(mine - theirs) == 1 else mine - theirs
        self.agents = []
        return {}, {"player": lead, "rival": -lead}, dict.fromkeys(actions, True), {}, {}


def always_five(obs):
    return 5


if __name__ == "__main__":
    policy = {"type": "ippo", "collect": {"n_sample": 256}, "learn": {"entropy_weight": 0.1}}
    games = {"pool_every": 256, "pool_share": 0.5}
    run = rlpipe.train({"policy": policy, "games": games}, env=Undercut, steps=5000)
    print(rlpipe.evaluate(run, against=always_five, episodes=200, sample=True))
