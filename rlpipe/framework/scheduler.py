"""The middleware scheduler: run each in order, then the code after each `yield` in reverse order."""

from collections.abc import Generator, Iterable, Sequence
from time import perf_counter
from types import GeneratorType
from typing import Any

from rlpipe.framework.context import Context
from rlpipe.framework.stage import Stage
from rlpipe.utils.errors import UsageError


class SkipRest(Exception):
    """Raise this, before any `yield`, to skip the later middleware for one iteration. Suspended generators resume."""


def run_stages(stages: Iterable[Stage], ctx: Context) -> bool:
    """Run one iteration, and return whether it reached the last stage.

    An exception is thrown into the suspended generators, innermost first. Any of them may handle it.
    """
    reached_the_end = False
    suspended: list[tuple[Stage, Generator[Any, None, Any]]] = []
    error: BaseException | None = None
    try:
        for stage in stages:
            began = perf_counter()
            try:
                result = stage.call(ctx)
                if type(result) is GeneratorType and _advance(result, None):
                    suspended.append((stage, result))
            finally:
                stage.seconds += perf_counter() - began
        reached_the_end = True
    except SkipRest:
        pass
    except BaseException as raised:
        error = raised

    for stage, generator in reversed(suspended):
        began = perf_counter()
        try:
            if _advance(generator, error):
                generator.close()
                raise UsageError(f"The middleware {stage.name} yielded twice; a middleware may yield once") from error
            error = None
        except SkipRest:
            error = UsageError(
                f"The middleware {stage.name} raised SkipRest after its yield, when the later middleware have "
                "already run; raise it before the yield, or use return"
            )
        except BaseException as raised:
            error = raised
        stage.seconds += perf_counter() - began
    if error is not None:
        raise error
    return reached_the_end


def check_order(stages: Sequence[Stage], ctx: Context) -> None:
    """Refuse a pipeline in which a middleware reads what no earlier one writes."""
    written: list[object] = []
    for position, stage in enumerate(stages):
        for needed in stage.reads:
            writer = ctx.missing(needed) if isinstance(needed, str) else getattr(needed, "writer", "its writer")
            if writer is None or needed in written:
                continue
            what = f"ctx.{needed}" if isinstance(needed, str) else str(needed)
            later = [each for each in stages[position + 1 :] if needed in (each.writes or ())]
            fix = f"move {later[0].name} before it" if later else f"add {writer} before it"
            raise UsageError(f"{stage.name} reads {what}, but no earlier middleware writes that; {fix}")
        if (writes := stage.writes) is None:
            return  # it may write anything
        written += writes


def _advance(generator: Generator[Any, None, Any], error: BaseException | None) -> bool:
    """Resume a generator, and return whether it has yielded."""
    try:
        next(generator) if error is None else generator.throw(error)
    except StopIteration:
        return False
    return True
