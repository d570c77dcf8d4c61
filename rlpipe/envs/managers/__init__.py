"""Env managers, which step many envs as one: in this process, in workers, or as a native vector env."""
