"""Comparing runs: their curves, their statistics, and the files that show them."""
