"""Plan a sweep's runs from its configs, grid and seeds, and check each before the first one starts."""

import hashlib
import itertools
import json
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from rlpipe.config.compile import compile_config
from rlpipe.config.keys import errors_for, schema_keys
from rlpipe.config.loading import load_config
from rlpipe.config.schema import budget_of, schema_for
from rlpipe.framework.runtime import idle_task
from rlpipe.framework.session.trackers import tracker_classes
from rlpipe.policy.registry import algorithm
from rlpipe.recipes.assembly import pipeline
from rlpipe.run.folder import Run
from rlpipe.run.tensorfile import FORMAT, DamagedFile, check_format
from rlpipe.tools.train import inherit_architecture
from rlpipe.utils.dotted import lookup
from rlpipe.utils.errors import UsageError
from rlpipe.utils.files import write_atomically
from rlpipe.utils.imports import as_name
from rlpipe.utils.plain import flattened
from rlpipe.utils.secrets import secrets_in
from rlpipe.utils.spelling import nearest

MOST_RUNS = 10_000

_RECORD = "sweep.json"
_OPEN_SECTIONS = ("env.kwargs.", "env.info_keys.", "policy.learn.optimizer_kwargs.", "policy.model.")


@dataclass(frozen=True)
class Job:
    """One run of a sweep."""

    name: str
    folder: Path
    config: Any

    @property
    def run(self) -> Run:
        return Run(self.folder)

    @property
    def log_path(self) -> Path:
        return self.folder.with_name(f"{self.folder.name}.log")

    @property
    def is_finished(self) -> bool:
        with suppress(OSError, ValueError):
            return self.run.summary.get("status") in ("finished", "solved")
        return False


def job(root: Path, name: str, config: Any, changes: Mapping[str, Any]) -> Job:
    return Job(name, root / name, load_config(config, changes))


def grid_jobs(
    root: Path, configs: Mapping[str, Any], grid: Mapping[str, Sequence[Any]], seeds: Sequence[int] | None
) -> list[Job]:
    """List a grid's runs in order of seed, so that an interrupted sweep covers all points evenly."""
    for key, values in grid.items():
        if isinstance(values, str | Mapping) or not isinstance(values, Sequence) or not values:
            raise UsageError(f"The grid needs a list of one or more values for {key}, not {values!r}")
        if len({repr(_comparable({key: value})) for value in values}) < len(values):
            raise UsageError(
                f"The grid has a value of {key} twice, in {list(values)}; give each once, and name lambdas"
            )
    if (count := len(configs) * math.prod(map(len, grid.values())) * len(seeds or [0])) > MOST_RUNS:
        raise UsageError(f"This grid has {count:,} runs, and the limit is {MOST_RUNS:,}; shrink it, or use --search")
    points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    for config, point in itertools.product(configs.values(), points):
        check_point(config, point)
    jobs = []
    for turn in range(len(seeds) if seeds else 1):
        for (name, config), point in itertools.product(configs.items(), points):
            seed = seeds[turn] if seeds else config.get("seed", 0)
            jobs.append(job(root, f"{_folder_name(name, point)}/seed_{seed}", config, {**point, "seed": seed}))
    return jobs


def check_point(config: Any, point: Mapping[str, Any]) -> None:
    """Build the run's pipeline. A key that rlpipe does not read is refused, since its runs would all be alike."""
    try:
        loaded = load_config(config, point)
        inherit_architecture(loaded)
        cfg = compile_config(loaded)
        known = list(schema_keys(schema_for(type(cfg.policy))))
        for key in point:
            if key in ("seed", "exp_name"):
                raise UsageError(f"A sweep sets {key} itself; use --seeds and --out")
            if key not in known and not key.startswith(_OPEN_SECTIONS):
                near = nearest(key, known)
                hint = f"; did you mean {near}?" if near else ""
                raise UsageError(f"{key} is not a setting of {cfg.policy.type}{hint}")
        clock = cfg.policy.clock
        if budget_of(cfg) is None or (cfg.max_env_step and clock.key != "max_env_step"):
            raise UsageError(f"Each run needs a budget of {clock.unit}s, and no other; give {clock.flag}")
        tracker_classes(cfg.trackers)
        with idle_task().start() as task:
            task.serial(*pipeline(cfg))
    except UsageError as error:
        where = ", ".join(f"{key}={value}" for key, value in point.items())
        raise UsageError(f"With {where}: {error}" if where else str(error)) from error.__cause__


def check_seeds(seeds: Iterable[int] | None) -> list[int] | None:
    if seeds is None:
        return None
    listed = list(itertools.islice(seeds, MOST_RUNS + 1)) if isinstance(seeds, Iterable) else []
    if not listed or not all(type(seed) is int and seed >= 0 for seed in listed) or len(set(listed)) < len(listed):
        raise UsageError(f"seeds is {seeds!r:.80}; give one or more different whole numbers, such as 0-4")
    return listed


def claim(root: Path, configs: Mapping[str, Any], search: Mapping[str, Any] | None = None) -> None:
    """Make the sweep's folder, or check that it holds this sweep. More configs may join those that it has."""
    ours = {
        name: _comparable({**config, "seed": config.get("seed", 0) if search else 0})
        for name, config in configs.items()
    }
    space, path = search and _comparable(search), root / _RECORD
    if root.is_file() or (root.is_dir() and not path.exists() and any(x.name[0] != "." for x in root.iterdir())):
        raise UsageError(f"{root} holds something that is not a sweep; name a new or empty folder")
    root.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(root / ".claim"):  # the shards of a sweep start together
        stored: dict[str, Any] = read_record(path) if path.exists() else {"configs": ours, "search": space}
        theirs = stored["configs"]
        differences = []
        for name in ours.keys() & theirs.keys():
            absent = theirs[name].keys() - ours[name].keys()
            dropped = _unused(absent, configs[name]) if absent else []
            differences += _differences({key: x for key, x in theirs[name].items() if key not in dropped}, ours[name])
        differences += [f"--search {each}" for each in _differences(stored["search"] or {}, space or {})]
        if not ours.keys() & theirs.keys():
            differences.append(f"it is of {', '.join(theirs)}")
        if differences:
            raise UsageError(f"{root} holds another sweep: {'; '.join(differences[:5])}. Name a new folder with --out")
        write_record(path, {"configs": theirs | ours, "search": space})


def _unused(keys: Iterable[str], config: Mapping[str, Any]) -> list[str]:
    """The keys that this config is refused for, though an earlier release ran with them."""
    schema = schema_for(algorithm(as_name(lookup(config, "policy.type"))).Settings)
    return [key for key in keys if errors_for(key, None, schema)]


def read_record(path: Path) -> dict[str, Any]:
    try:
        record: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
        version = int(record["format"])
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedFile(path, error) from None
    check_format(path, version)
    return record


def write_record(path: Path, record: Mapping[str, Any]) -> None:
    write_atomically(
        path, json.dumps({"format": FORMAT, **record}, indent=2).encode(), b"\n", private=bool(secrets_in(record))
    )


def config_name(source: object) -> str:
    return Path(source).stem if isinstance(source, str | os.PathLike) else "config"


def _comparable(config: Mapping[str, Any]) -> dict[str, str]:
    """Flatten a config to text values, without object addresses, which differ between processes."""
    return {key: re.sub(r" at 0x\w+", "", repr(value)) for key, value in flattened(config).items()}


def _differences(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    pairs = {key: (before.get(key, "not set"), now.get(key, "not set")) for key in {**before, **now}}
    return [f"{key} was {old} there, and is {new} now" for key, (old, new) in pairs.items() if old != new]


def _folder_name(config: str, point: Mapping[str, Any]) -> str:
    """Name a grid point's folder by its values, plus a checksum that keeps it unique on any file system."""
    values = sorted(_comparable(point).items())
    assignments = [key.rpartition(".")[2] + "=" + value.strip("'") for key, value in values]
    words = ",".join([config, *assignments])
    safe = re.sub(r"[^\w=,.+-]+", "_", words, flags=re.ASCII).lstrip(".-")[:100]
    return safe if safe == config else f"{safe}_{hashlib.sha256(repr([config, values]).encode()).hexdigest()[:6]}"
