"""What each line of a function reads, found from its bytecode. An opcode that is not listed here is an obstacle."""

import dis
import re
from dataclasses import dataclass, field
from itertools import takewhile
from types import CodeType

_LOAD_ATTRIBUTE = {"LOAD_ATTR", "LOAD_METHOD"}
_ATTRIBUTE = {*_LOAD_ATTRIBUTE, "LOAD_SUPER_ATTR", "STORE_ATTR", "DELETE_ATTR"}
_GLOBAL = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL"}
_PADDING = {"EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL"}
# The opcodes of Python 3.11 to 3.14 that touch only the stack, local variables and closures.
_LOCAL = re.compile(
    r"""(LOAD|STORE|DELETE)_(FAST\w*|DEREF) | LOAD_(CONST|SMALL_INT|COMMON_CONSTANT|CLOSURE|ASSERTION_ERROR|SPECIAL)
    | (BINARY|STORE|DELETE)_(SUBSCR|SLICE) | (BINARY|COMPARE|CONTAINS|IS)_OP | UNARY_\w+ | TO_BOOL
    | BUILD_(TUPLE|LIST|SET|MAP|CONST_KEY_MAP|SLICE|STRING) | LIST_(APPEND|EXTEND|TO_TUPLE) | SET_(ADD|UPDATE)
    | DICT_(MERGE|UPDATE) | MAP_ADD | UNPACK_(SEQUENCE|EX) | FORMAT_(VALUE|SIMPLE|WITH_SPEC) | CONVERT_VALUE
    | (POP_)?JUMP\w* | NOT_TAKEN | GET_(ITER|YIELD_FROM_ITER|LEN) | FOR_ITER | END_(FOR|SEND) | POP_(TOP|ITER|EXCEPT)
    | CALL(_KW|_FUNCTION_EX|_INTRINSIC_1)? | KW_NAMES | RETURN_(VALUE|CONST|GENERATOR) | YIELD_VALUE | SEND | RESUME
    | MAKE_(CELL|FUNCTION) | SET_FUNCTION_ATTRIBUTE | COPY(_FREE_VARS)? | SWAP | MATCH_(SEQUENCE|MAPPING|KEYS)
    | BEFORE_WITH | WITH_EXCEPT_START | PUSH_EXC_INFO | CHECK_EXC_MATCH | RAISE_VARARGS | RERAISE | CLEANUP_THROW""",
    re.VERBOSE,
)


@dataclass
class Line:
    """What one line of code names."""

    attributes: set[str] = field(default_factory=set)
    optional: set[str] = field(default_factory=set)
    """The literal names that it gives to `getattr` or `hasattr`."""
    paths: list[list[str]] = field(default_factory=list)
    """Each global with the attributes that follow it, such as `["torch", "nn", "Linear"]`."""
    unknown_opcode: str | None = None


def lines_of(code: CodeType) -> dict[int | None, Line]:
    """The lines of `code` by their number."""
    steps = [each for each in dis.get_instructions(code) if each.opname not in _PADDING]
    numbers = {offset: number for start, end, number in code.co_lines() for offset in range(start, end, 2)}
    lines: dict[int | None, Line] = {}
    at = 0
    while at < len(steps):
        step = steps[at]
        line = lines.setdefault(numbers.get(step.offset), Line())
        at += 1
        if step.opname in _ATTRIBUTE:
            line.attributes.add(step.argval)
        elif step.opname in _GLOBAL:
            if step.argval in ("getattr", "hasattr") and (name := _literal_name(steps[at:])):
                line.optional.add(name)
                continue
            attributes = _attribute_chain(steps[at:])
            line.paths.append([step.argval, *attributes])
            at += len(attributes)
        elif not _LOCAL.fullmatch(step.opname):
            line.unknown_opcode = step.opname
    return lines


def _attribute_chain(steps: list[dis.Instruction]) -> list[str]:
    """The attributes that the first steps load in a row. A jump's target may belong to another value."""
    return [each.argval for each in takewhile(lambda x: x.opname in _LOAD_ATTRIBUTE and not x.is_jump_target, steps)]


def _literal_name(steps: list[dis.Instruction]) -> str | None:
    """The name, if the steps are the arguments `(variable.a.b, "name")` and the call, perhaps with a simple default."""
    if not steps or not _loads_one_value(steps[0]):
        return None
    rest = steps[1 + len(_attribute_chain(steps[1:])) :]
    if len(rest) < 3 or rest[0].opname != "LOAD_CONST" or not isinstance(rest[0].argval, str):
        return None
    call, count = rest[1], 2
    if _loads_one_value(rest[1]):
        call, count = rest[2 + len(_attribute_chain(rest[2:]))], 3
    return rest[0].argval if (call.opname, call.arg) == ("CALL", count) else None


def _loads_one_value(step: dis.Instruction) -> bool:
    if step.opname == "LOAD_GLOBAL":
        return "NULL" not in step.argrepr  # or it begins another call
    return bool(re.fullmatch("LOAD_(FAST|FAST_CHECK|FAST_BORROW|DEREF|CONST|SMALL_INT)", step.opname))
