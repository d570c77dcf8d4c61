"""How a script is told to resume a run."""

RESUME_VARIABLE = "RLPIPE_RESUME"
AUTO = "auto"
"""A value of RLPIPE_RESUME: resume the folder that `exp_name` names, if it holds a run."""
