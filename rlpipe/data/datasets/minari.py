"""Reading and writing Minari's datasets, under MINARI_DATASETS_PATH. Nothing is downloaded."""

import json
import tempfile
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.envs.registration import EnvSpec, registry
from gymnasium.spaces import Dict, Tuple

from rlpipe.data.datasets.base import CHUNK_BYTES, MASKS, NEXT_MASKS, Columns, Dataset, by_path, reading
from rlpipe.utils.errors import UsageError
from rlpipe.utils.lazy import require

_ENV_SECTION = "rlpipe_env"
_EPISODES_AT_ONCE = 20  # an open HDF5 file caches something of each episode that it has read


def folder_of(dataset_id: str) -> Path:
    parse = require("minari.dataset.minari_dataset", "data").parse_dataset_id
    try:
        parse(dataset_id)
    except (ValueError, TypeError):
        raise UsageError(
            f"{dataset_id!r:.200} is neither a Minari id, such as me/lander-v0, "
            "nor the name of a .csv, .tsv, .parquet, .npz, .h5 or .hdf5 file"
        ) from None
    return Path(require("minari.storage", "data").get_dataset_path(dataset_id))


class MinariDataset(Dataset):
    def __init__(self, dataset_id: str) -> None:
        self.name = dataset_id
        folder, minari = folder_of(dataset_id), require("minari", "data")
        if not (folder / "data").is_dir():
            raise UsageError(
                f"There is no dataset {dataset_id} in {folder}; check the id and MINARI_DATASETS_PATH. "
                f"rlpipe downloads nothing; for a public dataset, run: minari download {dataset_id}"
            )
        try:
            with reading(f"the dataset {dataset_id}"):
                _refuse_making_env(json.loads((folder / "data" / "metadata.json").read_bytes()), dataset_id)
                dataset = minari.load_dataset(dataset_id, download=False)
        except ImportError as error:  # of its storage format
            raise UsageError(f"Cannot read the dataset {dataset_id}: {error}") from None
        self._storage, self.rows = dataset.storage, int(dataset.total_steps)
        self.spaces = dataset.observation_space, dataset.action_space
        metadata = self._storage.metadata
        with reading(f"the env of the dataset {dataset_id}"):
            self.env, self.lists_all_wrappers = metadata.get(_ENV_SECTION), not metadata.get(_ENV_SECTION)
            if self.lists_all_wrappers:
                specs = metadata.get("env_spec"), metadata.get("eval_env_spec")
                self.env, eval_env = (_env_section(json.loads(spec)) if spec else None for spec in specs)
                self.eval_env = None if eval_env == self.env else eval_env
        self._starts = [0]

    def chunks(self, only: str = "") -> Iterator[Columns]:
        waiting: list[Columns] = []
        size, self._starts = 0, [0]
        count = self._storage.total_episodes
        spans = (range(start, min(start + _EPISODES_AT_ONCE, count)) for start in range(0, count, _EPISODES_AT_ONCE))
        episodes = chain.from_iterable(map(self._storage.get_episodes, spans))
        for number in range(count):
            with reading(f"episode {number} of the dataset {self.name}"):
                columns = self._columns(next(episodes), number)
                waiting.append(columns)
                self._starts.append(self._starts[-1] + len(columns["rewards"]))
                size += sum(each.nbytes for each in columns.values())
                if size < CHUNK_BYTES and number < count - 1:
                    continue
                chunk = {name: np.concatenate([each[name] for each in waiting]) for name in columns}
            waiting, size = [], 0
            yield chunk
        if self._starts[-1] != self.rows:
            raise UsageError(
                f"The dataset {self.name} has {self._starts[-1]} steps, but its metadata says {self.rows}; "
                "restore a copy or record it again"
            )

    def where(self, row: int) -> str:
        episode = bisect_right(self._starts, row) - 1
        return f"row {row} (step {row - self._starts[episode]} of episode {episode})"

    def _columns(self, episode: Mapping[str, Any], number: int) -> Columns:
        steps = len(episode["rewards"])
        columns = by_path({name: episode[name] for name in ("actions", "rewards", "terminations", "truncations")})
        states = by_path(episode["observations"], "observations")
        masks = (episode.get("infos") or {}).get("action_mask")
        for name, column in (columns | states).items():
            if len(column) != (steps + 1 if name in states else steps):
                raise UsageError(
                    f"The column {name} has {len(column)} rows in episode {number} of the dataset {self.name}, which "
                    f"has {steps} rewards; an episode needs a row for each step, and one more observation"
                )
        for name, column in states.items():
            columns[name], columns[f"next_{name}"] = column[:-1], column[1:]
        if masks is not None and len(masks) == steps + 1:
            columns[MASKS], columns[NEXT_MASKS] = masks[:-1], masks[1:]
        columns["terminals"], columns["timeouts"] = columns.pop("terminations"), np.array(columns.pop("truncations"))
        if steps and not np.any(columns["terminals"][-1]):
            columns["timeouts"][-1] = True
        return {name: np.asarray(column) for name, column in columns.items()}


def _refuse_making_env(metadata: Mapping[str, Any], dataset_id: str) -> None:
    """To learn spaces that a dataset lacks, Minari calls whatever its spec names. Allow only a registered env."""
    if ("observation_space" in metadata and "action_space" in metadata) or not metadata.get("env_spec"):
        return
    spec = json.loads(metadata["env_spec"])
    known = registry.get(spec.get("id"))
    is_known = known and (known.entry_point, known.kwargs) == (spec.get("entry_point"), spec.get("kwargs"))
    if not is_known or spec.get("additional_wrappers"):
        raise UsageError(
            f"The dataset {dataset_id} stores no spaces, so reading it would run {spec.get('entry_point')}; "
            "if you trust it, load it with Minari and save it again"
        )


def _env_section(spec: Mapping[str, Any]) -> dict[str, Any]:
    module = str(spec.get("entry_point")).partition(":")[0]  # it registers the id, or one of its packages does
    kwargs = {key: value for key, value in spec.get("kwargs", {}).items() if key != "render_mode"}
    limit = {"max_episode_steps": spec["max_episode_steps"]} if spec.get("max_episode_steps") else {}
    wrappers = [{str(each["entry_point"]): each["kwargs"]} for each in spec.get("additional_wrappers", ())]
    env_id = spec["id"] if module.partition(".")[0] in ("gymnasium", "None") else f"{module}:{spec['id']}"
    return {"env_id": env_id, "kwargs": kwargs | limit, "wrappers": wrappers}


def check_vacant(dataset_id: str) -> Path:
    if (folder := folder_of(dataset_id)).exists():
        raise UsageError(f"The dataset {dataset_id} already exists, in {folder}; choose another name or version")
    return folder


def write_dataset(
    dataset_id: str,
    episodes: Iterable[Mapping[str, Any]],
    spaces: tuple[Space[Any], Space[Any]],
    env: Mapping[str, Any],
    spec: EnvSpec | None,
    description: str,
) -> Path:
    """Write `episodes`, with the fields of Minari's `EpisodeBuffer`, as a dataset. It appears only once complete."""
    folder, minari = check_vacant(dataset_id), require("minari", "data")
    require("h5py", "data")
    for space in spaces:
        _check_keys(space)
    namespaces, namespace = require("minari.namespace", "data"), dataset_id.rpartition("/")[0]
    buffer = require("minari.data_collector", "data").EpisodeBuffer
    try:
        if spec:
            spec.to_json()
    except (ValueError, TypeError):  # an id that was registered with a class; `env` still names it
        spec = None
    with tempfile.TemporaryDirectory(prefix=".recording-", dir=minari.storage.get_dataset_path()) as scratch:
        whole = Path(scratch, "dataset")
        whole.mkdir()
        new_storage = require("minari.dataset.minari_storage", "data").MinariStorage.new
        storage = new_storage(whole / "data", *spaces, spec, jpeg_encoding=False)
        about = {"dataset_id": dataset_id, "minari_version": minari.__version__, "description": description}
        storage.update_metadata({**about, _ENV_SECTION: dict(env)})
        storage.update_episodes(buffer(**episode) for episode in episodes)
        check_vacant(dataset_id)
        if namespace and namespace not in namespaces.list_local_namespaces():
            namespaces.create_namespace(namespace)
        return whole.rename(folder)


def _check_keys(space: Space[Any]) -> None:
    if isinstance(space, Tuple):
        for part in space:
            _check_keys(part)
    elif isinstance(space, Dict):
        for key, part in space.items():
            if not isinstance(key, str) or "/" in key:
                raise UsageError(
                    f"Minari cannot store the Dict key {key!r}; rename it in a wrapper, to text without a /"
                )
            _check_keys(part)
