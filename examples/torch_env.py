"""A maze as a TorchEnv. Its rollouts are compiled together with the policy, so no Python runs between steps."""

import torch
from gymnasium.spaces import Discrete, MultiDiscrete

import rlpipe
from rlpipe.envs import TorchEnv

PLAN = [
    "#########",
    "#...#...#",
    "#.#.#.#.#",
    "#.#...#.#",
    "#.#####.#",
    "#...#G..#",
    "#########",
]


class Maze(TorchEnv):
    """Walk from a random square to the goal. With the probability `slip`, a move goes in a random direction."""

    observation_space = MultiDiscrete([len(PLAN), len(PLAN[0])])  # the row and the column
    action_space = Discrete(4)
    max_episode_steps = 60

    moves = torch.tensor([[-1, 0], [0, 1], [1, 0], [0, -1]])
    walls = torch.tensor([[square == "#" for square in row] for row in PLAN])
    goals = torch.tensor([[square == "G" for square in row] for row in PLAN])
    starts = (~walls & ~goals).nonzero()
    slip = torch.tensor(0.1)  # a tensor, so that a curriculum can change it without a new build

    def initial(self, count, generator):
        index = torch.randint(len(self.starts), (count,), generator=generator, device=generator.device)
        return {"square": self.starts.to(index.device)[index]}

    def transition(self, state, action, generator):
        chance, turn = torch.rand(2, len(action), generator=generator, device=generator.device)
        direction = torch.where(chance < self.slip, (4 * turn).long(), action)
        ahead = state["square"] + self.moves.to(action.device)[direction]
        is_blocked = self.walls.to(action.device)[ahead[:, 0], ahead[:, 1]]
        return {"square": torch.where(is_blocked[:, None], state["square"], ahead)}

    def observation(self, state):
        return state["square"]

    def reward(self, state, action, next_state):
        return -torch.ones_like(action)

    def terminal(self, state):
        row, column = state["square"].unbind(1)
        return self.goals.to(row.device)[row, column]

    def transition_info(self, state, action, next_state):
        return {"is_success": self.terminal(next_state)}


if __name__ == "__main__":
    run = rlpipe.train({"exp_name": "maze", "policy": {"type": "ppo"}}, env=Maze, steps=40_000)
    result = rlpipe.evaluate(run, episodes=100)
    print(f"{result.info['is_success']:.0%} reach the goal, in {-result.mean_return:.1f} steps on average")
