"""Finds what one function reads and modifies, from its bytecode, which exists even where its source does not."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

from unistep.backends._interface.compilers import nested_code

_MUTATORS = frozenset({"append", "extend", "insert", "pop", "popitem", "remove", "clear", "update", "setdefault"})
_NEW_CONTAINER = frozenset({"BUILD_LIST", "BUILD_MAP", "BUILD_CONST_KEY_MAP", "LIST_EXTEND"})
_ATTRIBUTE = frozenset({"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"})
_VARIABLE = frozenset({"LOAD_FAST", "LOAD_DEREF"})
_NOISE = frozenset({"EXTENDED_ARG", "NOP", "PUSH_NULL", "NOT_TAKEN"})
_EFFECTS = {
    "STORE_ATTR": "sets the attribute {!r}",
    "DELETE_ATTR": "deletes the attribute {!r}",
    "STORE_GLOBAL": "sets the global {!r}",
    "DELETE_GLOBAL": "deletes the global {!r}",
    "IMPORT_NAME": "imports {!r}",
    "LOAD_BUILD_CLASS": "defines a class",
    # A handler could swallow the very error that says that the code cannot be traced.
    "CHECK_EXC_MATCH": "catches exceptions",
    "JUMP_IF_NOT_EXC_MATCH": "catches exceptions",
}


class OuterName(NamedTuple):
    """A global or a closure variable, with the attributes that directly follow it, as in `np.random.rand`."""

    is_global: bool
    name: str
    attributes: tuple[str, ...]


class CodeSummary(NamedTuple):
    references: tuple[OuterName, ...]
    own_attributes: tuple[str, ...]  # Those read from `self`.
    attributes: tuple[str, ...]  # Those read from anything else.
    effects: tuple[str, ...]  # In words, such as "sets the global 'count'".


class _Instruction(NamedTuple):
    name: str
    value: Any
    is_jump_target: bool


@functools.lru_cache(maxsize=1024)
def summarize(code: CodeType) -> CodeSummary:
    """The names that `code` reads, and its side effects. Nested functions and comprehensions count as part of it."""
    bodies = [list(_instructions(each)) for each in nested_code(code)]
    own = _local_containers(code, bodies)
    references: list[OuterName] = []
    attributes: list[str] = []
    own_attributes: list[str] = []
    effects: list[str] = []
    has_self = code.co_varnames[:1] == ("self",) and not any(
        "self" in inspect.getargs(each).args for each in list(nested_code(code))[1:]
    )
    has_self &= not any(name.startswith("STORE") and value == "self" for body in bodies for name, value, _ in body)
    for body in bodies:
        chained = 0
        for index, (name, value, _) in enumerate(body):
            before = body[max(index - 3, 0) : index]
            if name == "LOAD_GLOBAL" or (name == "LOAD_DEREF" and value in code.co_freevars):
                chain = tuple(each.value for each in itertools.takewhile(_continues_chain, body[index + 1 :]))
                chained = index + len(chain)
                if value != "__class__" and not _only_names_a_class(before):
                    references.append(OuterName(name == "LOAD_GLOBAL", value, chain))
            elif name in _ATTRIBUTE and index > chained:
                is_own = has_self and before[-1].name in _VARIABLE and before[-1].value == "self"
                (own_attributes if is_own and _continues_chain(body[index]) else attributes).append(value)
            if effect := _effect(body[index], before, own, code):
                effects.append(effect)
    return CodeSummary(tuple(dict.fromkeys(references)), tuple(own_attributes), tuple(attributes), tuple(effects))


def _instructions(code: CodeType) -> Iterator[_Instruction]:
    """The instructions, normalised across versions of Python."""
    is_target = False
    for each in dis.get_instructions(code):
        is_target |= each.is_jump_target
        if each.opname in _NOISE:
            continue
        if "_FAST" in each.opname:  # Such as LOAD_FAST_BORROW, or the pair STORE_FAST_LOAD_FAST.
            verbs = [word for word in each.opname.split("_") if word in ("LOAD", "STORE", "DELETE")]
            names = each.argval if isinstance(each.argval, tuple) else (each.argval,)
            yield from (_Instruction(f"{verb}_FAST", name, is_target) for verb, name in zip(verbs, names, strict=False))
        else:
            yield _Instruction("LOAD_CONST" if each.opname == "LOAD_SMALL_INT" else each.opname, each.argval, is_target)
        is_target = False


def _continues_chain(instruction: _Instruction) -> bool:
    return instruction.name in ("LOAD_ATTR", "LOAD_METHOD") and not instruction.is_jump_target


def _only_names_a_class(before: Sequence[_Instruction]) -> bool:
    """Whether what comes next is the class in `super(Class, self)` or in `isinstance(variable, Class)`."""
    last = [(each.name, each.value) for each in before[-2:]]
    if last[-1:] == [("LOAD_GLOBAL", "super")]:
        return True
    return len(last) == 2 and last[0] == ("LOAD_GLOBAL", "isinstance") and last[1][0] in _VARIABLE


def _local_containers(code: CodeType, bodies: Sequence[Sequence[_Instruction]]) -> set[str]:
    """The variables that only ever hold a list or a dict made in this call. Modifying those is no side effect."""
    made: set[str] = set()
    other = set(code.co_freevars)
    for each in nested_code(code):
        arguments = inspect.getargs(each)
        other.update(arguments.args)
        made.update([arguments.varkw] if arguments.varkw else [])
    for body in bodies:
        new = 0  # How many values on top of the stack are known to be new containers, as in `a, b = [], {}`.
        for name, value, is_jump_target in body:
            new = 0 if is_jump_target else new
            if name in ("STORE_FAST", "STORE_DEREF"):
                (made if new else other).add(value)
                new = max(new - 1, 0)
            elif name in _NEW_CONTAINER:
                new = 1 if value else new + 1
            elif not (name in ("SWAP", "ROT_TWO") and new >= (value or 2)):
                new = 0
    return made - other


def _effect(instruction: _Instruction, before: Sequence[_Instruction], own: set[str], code: CodeType) -> str:
    """The instruction's side effect in words, if it has one. `own` is from `_local_containers`."""
    name, value, _ = instruction

    def is_own(place: int) -> bool:
        return len(before) >= -place and before[place].name in _VARIABLE and before[place].value in own

    if name in ("STORE_DEREF", "DELETE_DEREF") and value in code.co_freevars:
        return f"sets the outer variable {value!r}"
    if name in _ATTRIBUTE and value in _MUTATORS and not is_own(-1):
        return f"calls {value}() on an object from outside"
    if name in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"):
        has_simple_key = name != "STORE_SLICE" and before[-1].name in (*_VARIABLE, "LOAD_CONST")
        return "" if has_simple_key and is_own(-2) else "assigns to an item of an object from outside"
    if name == "POP_TOP" and [each.name for each in before[-2:]] == ["POP_TOP"] * 2 and before[-2].is_jump_target:
        return "catches exceptions"  # A bare `except:` in Python 3.10.
    if name == "POP_TOP" and before and before[-1].name == "PUSH_EXC_INFO":
        return "catches exceptions"
    return _EFFECTS.get(name, "").format(value)
