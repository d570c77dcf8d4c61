"""A node's process: it opens the router, calls the user's function, and tells its launcher how that went."""

import json
import logging
import os
import pickle
import pkgutil
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlpipe.framework.router import node
from rlpipe.utils.errors import RunError, UsageError
from rlpipe.utils.files import write_atomically
from rlpipe.utils.orphans import follow_parent
from rlpipe.utils.out_of_memory import note_out_of_memory
from rlpipe.utils.terminal import StderrHandler, write_stderr

log = logging.getLogger("rlpipe.worker")


def serve(place: node.Place, main: Callable[[], Any] | str, report_path: Path | None = None, first: bool = True) -> Any:
    """Call `main`, a function or its dotted name, as the node `place`."""
    facts: dict[str, Any] = {}

    def report(**news: Any) -> None:
        facts.update(news)
        if report_path and report_path.parent.exists():
            write_atomically(report_path, json.dumps(facts, default=str).encode())

    _label_logs(place.node_id, facts)
    router = node.current = node.Router(place, report)
    try:
        router.open()
        if first:
            router.meet_company()
        result = (_resolve(main) if isinstance(main, str) else main)()
        report(result=result if isinstance(result, str | int | float | os.PathLike) else None)
        router.close()
        return result
    except SystemExit as error:
        router.close(flush=not error.code)
        raise
    except Exception as error:
        note_out_of_memory(error)
        report(error=_describe(error))
        raise
    finally:
        router.close(flush=False)
        node.current = node.Router()


def _describe(error: Exception) -> str:
    kind = "" if isinstance(error, UsageError | RunError) else f"{type(error).__name__}: "
    return "\n".join([f"{kind}{error}", *getattr(error, "__notes__", ())])


def _resolve(name: str) -> Callable[[], Any]:
    module, _, function = name.replace(":", ".").rpartition(".")
    try:
        found = getattr(pkgutil.resolve_name(f"{module}:"), function, None) if module else None
    except (ModuleNotFoundError, ValueError) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise UsageError(f"--main is {name}, but there is no module {module}; check --package") from None
        raise
    if not callable(found):
        raise UsageError(f"--main is {name}, which is no function; give MODULE.FUNCTION")
    return found  # type: ignore[no-any-return]


def _label_logs(node_id: int, facts: dict[str, Any]) -> None:
    """Start every log line with the node and its roles, whichever handler prints it."""
    make_record = logging.getLogRecordFactory()

    def labelled(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        record.msg = f"{' '.join(['node', str(node_id), *facts.get('roles', ())])}: {record.msg}"
        return record

    logging.setLogRecordFactory(labelled)
    logging.lastResort = StderrHandler()  # on the root logger, it would turn the user's `basicConfig` into a no-op
    logging.getLogger("rlpipe").setLevel(logging.INFO)


def _main(orders_path: str) -> int:
    follow_parent()
    orders = pickle.loads(Path(orders_path).read_bytes())  # written by the launcher, in a folder that only we can read
    sys.path[:] = orders["path"]
    main = orders["main"]
    try:
        function = main if isinstance(main, str) else lambda: pickle.loads(main)()
        serve(orders["place"], function, Path(orders_path).with_suffix(".json"), orders["first"])
    except UsageError:
        return 2
    except RunError as error:
        log.error("%s%s", "".join(traceback.format_exception(error.__cause__)) if error.__cause__ else "", error)
        return 1
    except Exception:
        log.exception("Failed")
        return 1
    finally:
        write_stderr("")
    return 0


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1]))
