"""Fusion: one loop for consecutive operations on each element, with their intermediates in registers."""

from collections import Counter
from collections.abc import Container, Hashable

from torch import Tensor

from rlpipe.compute.capture.lowering.loops import C_TYPES, Routine, each_element
from rlpipe.compute.capture.recording import place_of

_MOST_JOINED = 24  # operations in a loop; a longer one runs out of registers


def fuse(runs: list[list[Routine]], temporaries: Container[int]) -> list[list[Routine]]:
    """Join loops within each run. `temporaries` has the `place_of` each tensor that nothing else uses."""
    grouped = [_groups(run) for run in runs]
    places = [{place_of(x) for routine in group for x in routine.tensors} for run in grouped for group in run]
    users = Counter(place for each in places for place in each)
    private = {place for place, count in users.items() if count == 1 and place in temporaries}
    return [[_joined(group, private) if len(group) > 1 else group[0] for group in run] for run in grouped]


def _groups(routines: list[Routine]) -> list[list[Routine]]:
    groups: list[list[Routine]] = []
    for routine in routines:
        if groups and _can_join([*groups[-1], routine]):
            groups[-1].append(routine)
        else:
            groups.append([routine])
    return groups


def _can_join(group: list[Routine]) -> bool:
    """Whether they run over the same elements, and none reads another element than its own of what any writes."""
    if len(group) > _MOST_JOINED or not all(each.statement for each in group):
        return False
    operands = [_operands(each) for each in group]
    if len({each[0].shape for each in operands}) > 1:
        return False
    written = {place_of(each[0]): _view(each[0]) for each in operands}
    return all(written.get(place_of(x), _view(x)) == _view(x) for each in operands for x in each)


def _joined(group: list[Routine], private: Container[int]) -> Routine:
    tensors: list[Tensor] = []
    names: dict[Hashable, str] = {}
    lines = []
    for routine in group:
        operands = _operands(routine)
        for tensor in reversed(operands):  # what it writes comes last, since it may also read that
            if _view(tensor) in names:
                continue
            if tensor is operands[0] and place_of(tensor) in private:
                names[_view(tensor)] = f"v{len(names)}"
                lines.append(f"{C_TYPES[tensor.dtype]} {names[_view(tensor)]};")
            else:
                tensors.append(tensor)
                names[_view(tensor)] = f"{{{len(tensors)}}}"
        lines.append("{{ " + routine.statement.format(*[names[_view(each)] for each in operands]) + " }}")
    if not tensors:  # nothing is read, and nothing that is written is used
        return Routine("", [])
    leader = max(tensors, key=lambda each: each.is_contiguous())  # whose memory orders the loop
    return each_element("\n".join(lines), [leader, *tensors])


def _operands(routine: Routine) -> list[Tensor]:
    """Its tensors in the shape of its loop, without the dimensions of size 1."""
    return [each.expand_as(routine.tensors[0]).squeeze() for each in routine.tensors]


def _view(tensor: Tensor) -> Hashable:
    return tensor.data_ptr(), tensor.stride(), tensor.dtype
