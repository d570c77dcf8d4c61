"""Say which setting to lower when memory has run out."""

import traceback

GENERAL_ADVICE = "lower replay_buffer_size, policy.collect.n_sample, policy.learn.batch_size or env.collector_env_num"

_REPLAY = "replay_buffer_size, under policy.other.replay_buffer"
_ADVICE_BY_MODULE = {
    "rlpipe.framework.middleware.collector": "collecting; lower policy.collect.n_sample or env.collector_env_num",
    "rlpipe.framework.middleware.evaluator": "evaluating; lower env.evaluator_env_num",
    "rlpipe.framework.middleware.advantage": "estimating advantages; lower policy.collect.n_sample",
    "rlpipe.framework.middleware.learner": "learning; lower policy.learn.batch_size, or the sizes in policy.model",
    "rlpipe.framework.middleware.replay": f"using replay; lower policy.learn.batch_size or {_REPLAY}",
    "rlpipe.framework.session.recovery": f"saving or loading a snapshot; lower {_REPLAY}",
    "rlpipe.model.": "building the model; lower the sizes in policy.model",
}
# Torch raises a RuntimeError, whose text alone tells the cause: on a GPU, on a CPU, and on a CPU under Windows.
_TORCH_PHRASES = "out of memory", "can't allocate memory", "not enough memory"


def note_out_of_memory(error: BaseException) -> bool:
    """Whether `error` or its cause is a failed allocation. If so, add a note that names the setting to lower.

    The error keeps its type, for a program that catches it to try a smaller batch.
    """
    if not (_is_failed_allocation(error) or _is_failed_allocation(error.__cause__)):
        return False
    if not any(note.startswith("Out of memory while") for note in getattr(error, "__notes__", ())):
        error.add_note(f"Out of memory while {_advice(error)}")
    return True


def _is_failed_allocation(error: BaseException | None) -> bool:
    if isinstance(error, RuntimeError):
        return any(phrase in str(error) for phrase in _TORCH_PHRASES)
    return isinstance(error, MemoryError)


def _advice(error: BaseException) -> str:
    """The advice for the traceback's outermost known module, since one model may collect, evaluate and learn."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        for module, advice in _ADVICE_BY_MODULE.items():
            if str(frame.f_globals.get("__name__")).startswith(module):
                return advice
    return f"running; {GENERAL_ADVICE}"
