"""An env of small images that costs almost nothing to step."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

ROWS, COLUMNS, CELL = 10, 15, 4


class Catch(gymnasium.Env):
    """Move a paddle along the bottom row, to meet a falling ball."""

    observation_space = Box(0, 255, (ROWS * CELL, COLUMNS * CELL, 3), np.uint8)
    action_space = Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.column, self.paddle = 0, self.np_random.integers(COLUMNS), COLUMNS // 2
        return self.image(), {}

    def step(self, action):
        self.row += 1
        self.paddle = min(max(self.paddle + action - 1, 0), COLUMNS - 1)
        landed = self.row == ROWS - 1
        return self.image(), float(landed and self.paddle == self.column), landed, False, {}

    def image(self):
        cells = np.zeros((ROWS, COLUMNS, 3), np.uint8)
        cells[self.row, self.column, 0] = cells[-1, self.paddle, 1] = 255
        return cells.repeat(CELL, 0).repeat(CELL, 1)


gymnasium.register("Catch-v0", Catch)
