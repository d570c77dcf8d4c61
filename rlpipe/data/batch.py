"""Named arrays that share their leading dimensions."""

import sys
from collections.abc import Callable, ItemsView, KeysView, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from rlpipe.data.repeated import Repeated
from rlpipe.utils.arrays import register


class Batch:
    """Arrays or tensors by name, perhaps nested, with the same leading dimensions.

    A name selects a field: `batch.reward` or `batch["reward"]`. Any other index selects from every field:
    `batch[-1]`, `batch[:, 0]`, `batch[batch.terminated]`. `len(batch)` is the first dimension.
    """

    __slots__ = ("_fields",)
    _fields: dict[str, Any]

    def __init__(self, fields: "Mapping[str, Any] | Batch | None" = None, /, **more: Any) -> None:
        if fields is not None:
            more = {**(fields._fields if isinstance(fields, Batch) else fields), **more}
        for name, value in more.items():
            if isinstance(value, dict):
                more[name] = Batch(value)
        _set_fields(self, more)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            value = self._fields[index]
            return self._expand(index) if type(value) is Repeated else value
        return self.map(lambda array: array[index])

    def __setitem__(self, name: str, value: Any) -> None:
        if not isinstance(name, str):
            raise TypeError(f"A Batch is assigned to by field: write batch.reward[{name!r}] = ...")
        self._fields[name] = Batch(value) if isinstance(value, dict) else value

    def __delitem__(self, name: str) -> None:
        del self._fields[name]

    def __getattr__(self, name: str) -> Any:
        try:
            value = self._fields[name]
        except KeyError:
            raise AttributeError(f"This Batch has no field {name!r}; it has {', '.join(self._fields)}") from None
        return self._expand(name) if type(value) is Repeated else value

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __reduce__(self) -> tuple[Any, ...]:
        return Batch, (self._fields,)

    def __contains__(self, name: object) -> bool:
        return name in self._fields

    def __len__(self) -> int:
        return len(next(iter(self._fields.values()), ()))

    def __iter__(self) -> NoReturn:
        raise TypeError(
            "A Batch is columns, not a list of transitions: work on a whole field, as in "
            "`batch.reward *= 0.1`, or loop over batch.keys()"
        )

    def __repr__(self) -> str:
        fields = (f"{name}={getattr(leaf, 'dtype', '')}{list(np.shape(leaf))}" for name, leaf in leaves(self))
        return f"Batch({', '.join(fields)})"

    def keys(self) -> KeysView[str]:
        """The field names."""
        return self._fields.keys()

    def items(self) -> ItemsView[str, Any]:
        """The `(name, value)` pairs of the fields."""
        return self._fields.items()

    def get(self, name: str, default: Any = None) -> Any:
        """The field `name`, or `default` if there is none."""
        return self[name] if name in self._fields else default

    def select(self, *names: str) -> "Batch":
        """A batch with only the named fields, skipping any that are missing. The arrays are shared."""
        return Batch({name: self._fields[name] for name in names if name in self._fields})

    def map(self, function: Callable[[Any], Any]) -> "Batch":
        """A batch with `function` applied to every array."""
        mapped = object.__new__(Batch)
        fields = self._fields.items()
        _set_fields(mapped, {name: x.map(function) if type(x) is Batch else function(x) for name, x in fields})
        return mapped

    def flatten(self) -> "Batch":
        """Merge the first two dimensions: `[steps, envs, ...]` becomes `[steps * envs, ...]`."""
        return self.map(as_rows)

    @staticmethod
    def stack(batches: Sequence["Batch"]) -> "Batch":
        """Join batches along a new first dimension."""
        joined: Batch = tree_map(_stack, *batches)
        return joined

    @staticmethod
    def concatenate(batches: Sequence["Batch"], axis: int = 0) -> "Batch":
        """Join batches along an existing dimension: 0 for steps, 1 for envs."""
        joined: Batch = concatenated(batches, axis)
        return joined

    def _expand(self, name: str) -> Any:
        """Replace a `Repeated` field by its plain array, so that the reader may also write to it."""
        self._fields[name] = self._fields[name].expanded()
        return self._fields[name]


_set_fields = vars(Batch)["_fields"].__set__  # past __setattr__, which would make a field of it
register(Batch, "Batch", lambda batch: batch._fields, Batch)


def _library(array: Any) -> Any:
    """Return the module `torch` for a tensor, and `numpy` otherwise. Env workers must not import torch."""
    torch = sys.modules.get("torch")
    return torch if isinstance(array, getattr(torch, "Tensor", ())) else np


def _stack(*arrays: Any) -> Any:
    return _library(arrays[0]).stack(arrays) if holds_tensors(arrays[0]) else np.array(arrays)


def as_rows(array: Any) -> Any:
    """Reshape an array or a tensor from `[steps, envs, ...]` to `[steps * envs, ...]`."""
    shape = array.shape
    return array.reshape(shape[0] * shape[1], *shape[2:])


def concatenated(trees: Sequence[Any], axis: int = 0) -> Any:
    """Join arrays, tensors or batches along an existing dimension."""
    return tree_map(lambda *each: _library(each[0]).concatenate(each, axis), *map(expanded, trees))


def holds_tensors(tree: Any) -> bool:
    """Whether an array or a `Batch` is of torch's tensors, going by its first field."""
    while isinstance(tree, Batch):
        tree = next(iter(tree._fields.values()), None)
    return type(tree) is not np.ndarray and _library(tree) is not np


def to_arrays(tree: Any) -> Any:
    """Convert an array, a tensor or a `Batch` to NumPy. Tensors on the CPU share their memory."""
    if type(tree) is np.ndarray:
        return tree
    if isinstance(tree, Batch):
        return tree.map(to_arrays)
    if type(tree) is Repeated:
        return tree.converted(to_arrays)
    return tree if _library(tree) is np else tree.numpy(force=True)


def expanded(tree: Any) -> Any:
    """An array or a `Batch` with a plain array in place of each `Repeated`."""
    if isinstance(tree, Batch):
        return tree.map(expanded)
    return tree.expanded() if type(tree) is Repeated else tree


def is_plain(tree: Any) -> bool:
    """Whether an array or a `Batch` has no `Repeated`."""
    if isinstance(tree, Batch):
        return all(map(is_plain, tree._fields.values()))
    return type(tree) is not Repeated


def tree_map(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Apply `function` to matching arrays of values that are each an array or a `Batch`."""
    if not isinstance(first, Batch):
        return function(first, *others)
    if not others:
        return first.map(function)
    for other in others:
        if other._fields.keys() != first._fields.keys():
            raise ValueError(f"These batches have different fields: {list(first.keys())} and {list(other.keys())}")
    return Batch(
        {name: tree_map(function, value, *[other._fields[name] for other in others]) for name, value in first.items()}
    )


def leaves(tree: Any, path: str = "") -> list[tuple[str, Any]]:
    """Each array of an array or a `Batch`, with its dotted path. For a `Repeated`, that is its distinct rows."""
    if not isinstance(tree, Batch):
        return [(path, tree)]
    found = []
    for name, value in tree._fields.items():
        name = f"{path}.{name}" if path else name
        if isinstance(value, Batch):
            found += leaves(value, name)
        else:
            found.append((name, value.values if type(value) is Repeated else value))
    return found
