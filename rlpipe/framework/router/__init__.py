"""Processes, and reliable messages between them over NNG. Nothing here knows of reinforcement learning."""
