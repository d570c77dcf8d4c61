"""Snapshots on disk.

A rank has two slots, and writes to them in turn, so the newest two snapshots share no file and damage to one
leaves the other whole. A large array is cut into chunks that are named by their hash. Only the chunks that have
changed since the slot was last used are written, straight from the array's memory, or one at a time from a GPU.
"""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
import torch

from rlpipe.compute.tensors import CPU
from rlpipe.run.folder import Run
from rlpipe.run.tensorfile import DamagedFile, read_tensors, write_tensors
from rlpipe.run.upgrade import upgrade_encoded_snapshot, upgrade_snapshot
from rlpipe.utils import arrays
from rlpipe.utils.files import sync_folder, write_atomically

_CHUNK_BYTES = 4 * 2**20
_SMALL_BYTES = 2**20  # an array up to this size stays in the state file


class Slot:
    """One of a rank's two places for a snapshot: `snapshot/rankN/a` or `snapshot/rankN/b` in the run folder."""

    def __init__(self, run: Run, rank: int, name: str) -> None:
        folder = run.snapshot_dir / f"rank{rank}" / name
        self._run = run
        self.path = folder / "state.safetensors"
        self._chunks = folder / "chunks"
        self._verified: set[str] = set()  # chunks that this process has written or checked

    def write(self, state: Any, label: dict[str, Any]) -> None:
        """Replace this slot's snapshot. Until the last step, the old one is whole."""
        found: list[arrays.Array | arrays.Deferred] = []
        tree = arrays.split(state, found)
        small = []
        layouts: list[dict[str, Any]] = []
        before = set(self._chunks.glob("*.safetensors"))
        try:
            for array in found:
                layouts.append({"dtype": array.dtype.str, "shape": array.shape})
                if isinstance(array, arrays.Deferred) and array.is_gpu_tensor:
                    layouts[-1]["on_gpu"] = True
                if array.nbytes > _SMALL_BYTES:
                    layouts[-1]["chunks"] = [self._write_chunk(part) for part in _parts(array)]
                else:
                    small.append(arrays.raw_bytes(array))
            if self._chunks.exists():
                sync_folder(self._chunks)
            # Safetensors limits its header to 100 MB, which a long list of transitions would overflow.
            index = np.frombuffer(json.dumps({"tree": tree, "arrays": layouts}).encode(), np.uint8)
            tensors = {"index": _joined([index]), "small": _joined(small)}
            write_tensors(self.path, tensors, {"label": label}, private=self._is_private())
            sync_folder(self.path.parent)
        except OSError:
            self._remove_chunks_except(before)  # on a full disk, leave room for the rest of the run
            raise
        self._remove_chunks_except({self._chunk_path(name) for each in layouts for name in each.get("chunks", ())})

    def label(self) -> dict[str, Any]:
        """Read the label that `write` stored with the state."""
        _, header = read_tensors(self.path)
        if "label" not in header:
            raise DamagedFile(self.path, "it holds no snapshot")
        return dict(header["label"])

    def read(self, device: torch.device = CPU) -> Any:
        """Read the state, in the present format. Tensors that were on a GPU go to `device`."""
        tensors, header = read_tensors(self.path)
        index, small = json.loads(tensors["index"].numpy().tobytes()), tensors["small"].numpy()
        found: list[Any] = []
        for layout in index["arrays"]:
            if (dtype := np.dtype(layout["dtype"])).hasobject:
                raise DamagedFile(self.path, "it describes an array of objects")
            array = np.empty(layout["shape"], dtype)
            if "chunks" in layout:
                for part, name in zip(_parts(array), layout["chunks"], strict=True):
                    part[:] = self._read_chunk(name)
            else:
                arrays.raw_bytes(array)[:] = small[: array.nbytes]
                small = small[array.nbytes :]
            found.append(torch.from_numpy(array).to(device) if layout.get("on_gpu") else array)
        upgrade_encoded_snapshot(index["tree"], header["format"])
        state = arrays.join(index["tree"], found)
        upgrade_snapshot(state, header["format"], self._run)
        return state

    def _is_private(self) -> bool:
        """The state repeats some settings, so it is private if the config is."""
        return self._run.has_config and not self._run.config_path.stat().st_mode & 0o044

    def _write_chunk(self, data: arrays.Array) -> str:
        name = hashlib.sha256(data.data).hexdigest()
        if name not in self._verified or not self._chunk_path(name).exists():
            try:
                self._read_chunk(name)
            except DamagedFile:
                self._chunks.mkdir(parents=True, exist_ok=True)
                write_atomically(self._chunk_path(name), safetensors.numpy.save({"bytes": data}))
                self._verified.add(name)
        return name

    def _read_chunk(self, name: str) -> arrays.Array:
        path = self._chunk_path(name)
        try:
            data = safetensors.numpy.load(path.read_bytes())["bytes"]
        except (OSError, KeyError, safetensors.SafetensorError) as error:
            raise DamagedFile(path, error) from None
        if hashlib.sha256(data.data).hexdigest() != name:
            raise DamagedFile(path, "its checksum does not match")
        self._verified.add(name)
        return arrays.raw_bytes(data)

    def _chunk_path(self, name: str) -> Path:
        return self._chunks / f"{name}.safetensors"

    def _remove_chunks_except(self, wanted: set[Path]) -> None:
        for path in set(self._chunks.glob("*")) - wanted:
            path.unlink()
            self._verified.discard(path.stem)


def slots(run_path: Path, rank: int) -> list[Slot]:
    return [Slot(Run(run_path), rank, name) for name in ("a", "b")]


def _joined(parts: list[arrays.Array]) -> torch.Tensor:
    return torch.from_numpy(np.concatenate([np.empty(0, np.uint8), *parts]))


def _parts(array: arrays.Array | arrays.Deferred) -> Iterator[arrays.Array]:
    starts = range(0, array.nbytes, _CHUNK_BYTES)
    if isinstance(array, arrays.Deferred):
        return (array.byte_range(start, start + _CHUNK_BYTES) for start in starts)
    data = arrays.raw_bytes(array)
    return (data[start : start + _CHUNK_BYTES] for start in starts)
