"""Batched simulators that are not Gymnasium vector envs: Isaac Lab and ManiSkill."""
