"""Capture: turning a function of tensors into something faster that gives the same results."""
