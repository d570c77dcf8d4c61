"""Envs that are pure torch functions. Unlike the rest of `envs`, these modules import torch."""
