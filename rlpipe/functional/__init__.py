"""RL formulas as pure functions."""
