"""Replay: one columnar storage, and views of it that each have their own middleware."""
