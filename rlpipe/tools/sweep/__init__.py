"""Experiments of many runs: seeds, grids and searches that can be killed at any time and continued."""
