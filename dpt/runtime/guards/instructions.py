"""What each bytecode instruction reads and writes, given its real operands."""

import bisect
import collections
import dis
import functools
import itertools
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from dpt.ir.varying import is_int
from dpt.runtime.guards import clock, locations, trust
from dpt.runtime.guards.calls import Calls
from dpt.runtime.guards.footprint import Access, Depth, Footprint
from dpt.runtime.guards.frames import NULL, Slots
from dpt.runtime.guards.locations import is_a, item_reader
from dpt.runtime.guards.stack_depth import jumps, leaves, stack_effect, with_stacks


class Instruction(NamedTuple):
    offset: int
    effect: Callable[..., Depth | None] | None
    """A method of `Frame`, which takes this instruction and its operands."""
    operands: range
    """Their slots."""
    argument: Any
    access: Access
    onward: range
    by_jump: range
    """The frame must next be seen at one of these offsets, unless this leaves it."""
    leaves: bool
    previous: int
    top: int
    """The offset of the instruction before it, and the slot where that leaves its result."""


class Frame(Calls):
    """A frame of observed code. Its methods return what those of `Calls` do."""

    def __init__(
        self, frame: types.FrameType, slots: Slots, footprint: Footprint, is_dpt: bool
    ) -> None:
        super().__init__(footprint, is_dpt)
        self.frame, self.slots = frame, slots
        self.depth: Depth | None = None
        """How deeply the current instruction reads what Python code returns to it."""
        self.is_output = False
        """Whether the current instruction only prints or logs."""

    def run(self, instruction: Instruction) -> None:
        assert instruction.effect
        self.access, self.is_output = instruction.access, False
        operands = map(self.slots.__getitem__, instruction.operands)
        if self.footprint.readings.by_id:
            self._run_beside_readings(instruction, list(operands))
        else:
            self.depth = instruction.effect(self, instruction.argument, *operands)

    def _run_beside_readings(self, instruction: Instruction, operands: list[Any]) -> None:
        """A reading of the clock may be moved, converted and logged. Any other use is refused."""
        effect, argument = instruction.effect, instruction.argument
        assert effect
        is_used = any(map(self.footprint.readings.are_in, operands))
        given = [x for x in operands if x is not NULL]
        if is_used and effect in _COMPUTES and all(map(clock.is_plain, given)):
            self.depth, self.gives_reading = None, True
            return
        self.depth = effect(self, argument, *operands)  # output ends here, by an exception
        if is_used and not (self.gives_reading or self._only_moves(effect, argument, given)):
            raise clock.misuse()

    def _only_moves(self, effect: object, argument: Any, operands: list[Any]) -> bool:
        first = operands[0]
        if effect is Frame.compare_identity:
            return True
        if effect is Frame.load_attribute:
            return is_a(locations.class_member(type(first), argument), trust.NATIVE_METHODS)
        if effect is Frame.store_item:
            return not any(map(self.footprint.readings.are_in, operands[1:]))
        if effect not in _CALLS:
            return False
        if type(first) is types.BuiltinFunctionType:
            first = trust.unbound(first)[0]
        elif type(first) is types.MethodType:
            first = first.__func__
        is_python = type(first) is types.FunctionType and first not in trust.LOOKUP_METHODS
        return is_python or first is list.append or first is collections.deque.append

    def take_reading(self, last: Instruction | None, instruction: Instruction) -> None:
        """The last instruction's result, which is on the stack when the next one starts."""
        self.gives_reading = False
        if last is None or last.offset != instruction.previous:
            raise clock.misuse()
        self.footprint.readings.add(self.slots[instruction.top])

    def load_global(self, name: str) -> None:
        if self._is_known(self.frame.f_globals, name, "{1}"):
            return
        for names in self.frame.f_globals, self.frame.f_builtins:
            self.footprint.touch(names, name, "{1}", item_reader(names, name), self.access)
            if name in names:
                break

    def store_global(self, name: str) -> None:
        names = self.frame.f_globals
        location = self.footprint.touch(names, name, "{1}", item_reader(names, name), Access.SET)
        location.write = locations.item_writer(names, name)

    def load_name(self, name: str) -> None:
        """In a class's body, or under `eval`."""
        self.footprint.read_item(self.frame.f_locals, name)
        if name not in self.frame.f_locals:
            self.load_global(name)

    def store_name(self, name: str) -> None:
        self.footprint.write_item(self.frame.f_locals, name)

    def load_cell(self, variable: tuple[int, str]) -> None:
        self._touch_cell(*variable, self.access)

    def store_cell(self, variable: tuple[int, str]) -> None:
        self._touch_cell(*variable, Access.SET)

    def _touch_cell(self, slot: int, name: str, access: Access) -> None:
        if self.footprint.is_outside(cell := self.slots[slot]):
            location = self.footprint.touch(cell, name, "{1}", locations.cell_reader(cell), access)
            if access is Access.SET:
                location.write = functools.partial(setattr, cell, "cell_contents")

    def import_module(self, name: str) -> None:
        if name in sys.modules:
            self.footprint.look_up(sys.modules, name, "{1}", item_reader(sys.modules, name))

    def load_attribute(self, name: str, owner: Any) -> Depth | None:
        return self.get(owner, name)

    def load_from_super(self, name: str, cls: type, owner: Any) -> Depth | None:
        return self.get(super(cls, owner), name)

    def store_attribute(self, name: str, owner: Any) -> Depth | None:
        return self.special("__setattr__", owner, name, None)

    def delete_attribute(self, name: str, owner: Any) -> Depth | None:
        return self.special("__delattr__", owner, name)

    def load_item(self, _: object, container: Any, *key: Any) -> Depth | None:
        return self.special("__getitem__", container, key[0] if len(key) == 1 else slice(*key))

    def store_item(self, _: object, content: Any, container: Any, *key: Any) -> Depth | None:
        index = key[0] if len(key) == 1 else slice(*key)
        return self.special("__setitem__", container, index, content)

    def contains(self, _: object, member: Any, container: Any) -> Depth | None:
        if locations.class_member(type(container), "__contains__") is locations.MISSING:
            return self.operate(_, member, container)
        return self.special("__contains__", container, member)

    def test(self, _: object, item: Any) -> Depth | None:
        if type(item) in trust.VALUES:
            return None
        if is_a(item, trust.CONTAINERS):
            return self.special("__len__", item)
        return self.special("__bool__", item) or self.special("__len__", item)

    def iterate(self, _: object, iterable: Any) -> Depth:
        self.footprint.read(iterable, depth=Depth.MEMBERS)
        return Depth.NESTED

    def advance(self, _: object, iterator: Any) -> Depth | None:
        return None if type(iterator) is types.GeneratorType else Depth.NESTED

    def enter(self, _: object, manager: Any) -> Depth | None:
        return self.special("__enter__", manager)

    def add_in_place(self, _: object, target: Any, other: Any) -> Depth | None:
        if is_a(target, list):
            return self.special("__iadd__", target, other)
        return self.operate(_, target, other)

    def operate(self, _: object, *operands: Any) -> Depth:
        """Any instruction that is not known to do less."""
        self.footprint.read(*operands, depth=Depth.NESTED)
        return Depth.NESTED

    def hash_keys(self, _: object, *keys: Any) -> None:
        """It reads nothing that could change, but does more than move them."""

    def compare_identity(self, _: object, *operands: Any) -> None:
        """Python has one object for each small integer, but not for a size that varies."""
        if all(map(is_int, operands)):
            self.footprint.misread += [x for x in operands if type(x) is not int]

    def match_class(self, _: object, subject: Any, *pattern: Any) -> Depth:
        self.footprint.read(subject, depth=Depth.ATTRIBUTES)
        return Depth.NESTED

    def call_with(self, names: tuple[str, ...], *operands: Any) -> Depth | None:
        function, *arguments = [x for x in operands if x is not NULL]
        if type(function) is types.FunctionType and function not in trust.LOOKUP_METHODS:
            return None
        count = len(arguments) - len(names)
        keywords = dict(zip(names, arguments[count:], strict=True))
        return self.call(function, arguments[:count], keywords)

    def call_with_names(self, _: object, *operands: Any) -> Depth | None:
        return self.call_with(operands[-1], *operands[:-1])

    def call_unpacking(self, _: object, *operands: Any) -> Depth | None:
        function, arguments, *keywords = [x for x in operands if x is not NULL]
        self.iterate(_, arguments)
        if not is_a(arguments, tuple | list):  # it could be looked into only by using it up
            return self.call(function, (), {}) and self.operate(_, function, arguments, *keywords)
        return self.call(function, tuple(arguments), keywords[0] if keywords else {})


_EFFECTS: dict[str, tuple[Any, int | None]] = {
    name: (effect, count)
    for effect, count, names in [
        (Frame.load_global, 0, "LOAD_GLOBAL LOAD_FROM_DICT_OR_GLOBALS"),
        (Frame.store_global, 0, "STORE_GLOBAL DELETE_GLOBAL"),
        (Frame.load_name, 0, "LOAD_NAME"),
        (Frame.store_name, 0, "STORE_NAME DELETE_NAME"),
        (Frame.load_cell, 0, "LOAD_DEREF LOAD_CLASSDEREF LOAD_FROM_DICT_OR_DEREF"),
        (Frame.store_cell, 0, "STORE_DEREF DELETE_DEREF"),
        (Frame.import_module, 0, "IMPORT_NAME"),
        (Frame.load_attribute, 1, "LOAD_ATTR LOAD_METHOD IMPORT_FROM"),
        (Frame.load_from_super, 2, "LOAD_SUPER_ATTR"),
        (Frame.store_attribute, 1, "STORE_ATTR"),
        (Frame.delete_attribute, 1, "DELETE_ATTR"),
        (Frame.load_item, None, "BINARY_SUBSCR BINARY_SLICE []"),
        (Frame.store_item, 3, "STORE_SUBSCR"),
        (Frame.store_item, 4, "STORE_SLICE"),
        (Frame.operate, 2, "DELETE_SUBSCR"),
        (Frame.operate, None, "BUILD_STRING"),
        (Frame.hash_keys, None, "BUILD_SET"),
        (Frame.hash_keys, 1, "SET_ADD"),
        (Frame.compare_identity, 2, "IS_OP"),
        (Frame.contains, 2, "CONTAINS_OP"),
        (Frame.test, 1, "TO_BOOL UNARY_NOT POP_JUMP_IF_TRUE POP_JUMP_IF_FALSE"),
        (Frame.test, 1, "JUMP_IF_TRUE_OR_POP JUMP_IF_FALSE_OR_POP"),
        (Frame.iterate, 1, "GET_ITER GET_YIELD_FROM_ITER UNPACK_SEQUENCE UNPACK_EX"),
        (Frame.iterate, 1, "LIST_EXTEND SET_UPDATE DICT_UPDATE DICT_MERGE"),
        (Frame.advance, 1, "FOR_ITER"),
        (Frame.enter, 1, "BEFORE_WITH"),
        (Frame.add_in_place, 2, "+="),
        (Frame.match_class, 3, "MATCH_CLASS"),
        (Frame.call_with, None, "CALL"),
        (Frame.call_with_names, None, "CALL_KW"),
        (Frame.call_unpacking, None, "CALL_FUNCTION_EX"),
    ]
    for name in names.split()
}
"""With the number of operands. None stands for all that the instruction takes to leave a result."""

_CALLS = (Frame.call_with, Frame.call_with_names, Frame.call_unpacking)
_COMPUTES = (*_CALLS, Frame.operate, Frame.add_in_place)

_ONLY_MOVES_REFERENCES = (
    *("LOAD_FAST", "STORE_FAST", "DELETE_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_CLOSURE"),
    *("LOAD_LOCALS", "LOAD_BUILD_CLASS", "LOAD_ASSERTION_ERROR", "LOAD_COMMON_CONSTANT"),
    *("LOAD_SPECIAL", "BUILD_", "MAKE_", "SET_FUNCTION_ATTRIBUTE", "SETUP_ANNOTATIONS"),
    *("LIST_APPEND", "LIST_TO_TUPLE", "INTRINSIC_LIST_TO_TUPLE", "MAP_ADD"),
    *("COPY", "SWAP", "PUSH_", "POP_", "JUMP_", "RETURN_", "YIELD_VALUE", "SEND", "END_"),
    *("RESUME", "NOP", "NOT_TAKEN", "PRECALL", "KW_NAMES", "EXTENDED_ARG", "RAISE", "RERAISE"),
    *("CHECK_EXC_MATCH", "WITH_EXCEPT_START", "CLEANUP_THROW", "INTRINSIC_STOPITERATION_ERROR"),
)
"""How the names of such instructions begin."""


@functools.lru_cache(maxsize=4096)
def instructions_of(code: types.CodeType, is_dpt: bool) -> dict[int, Instruction]:
    """By offset. Python may announce an instruction at its own or at its EXTENDED_ARG's."""
    listing = [x for x in with_stacks(code) if x[0].opname != "EXTENDED_ARG"]
    instructions = [instruction for instruction, _ in listing]
    effects = [_effect_of(instruction, is_dpt) for instruction in instructions]
    counted = _augmented_targets(instructions)
    pairs = zip(instructions, effects, strict=True)
    landmarks = [x.offset for x, (effect, _) in pairs if effect or jumps(x) or leaves(x)]

    def up_to_landmark(start: int, after: int) -> range:
        """Python does not announce all instructions, but never skips one that matters."""
        position = bisect.bisect_left(landmarks, after)
        return range(start, landmarks[min(position, len(landmarks) - 1)] + 1)

    found: dict[int, Instruction] = {}
    for position, (instruction, stack) in enumerate(listing):
        start = offset = instruction.offset
        while start and code.co_code[start - 2] == dis.EXTENDED_ARG:
            start -= 2
        (effect, count), target = effects[position], instruction.argval
        entry = Instruction(
            offset,
            effect,
            stack[max(len(stack) - count, 0) :],
            _argument_of(code, instruction, instructions[max(position - 2, 0) : position]),
            Access.COUNT if instruction.positions in counted else Access.READ,
            up_to_landmark(start, offset + 1),
            up_to_landmark(target, target) if jumps(instruction) else range(0),
            leaves(instruction),
            instructions[position - 1].offset,
            stack.stop - 1,
        )
        found |= dict.fromkeys(range(start, offset + 1, 2), entry)
    return found


def _augmented_targets(listing: list[dis.Instruction]) -> set[dis.Positions | None]:
    """Places in the source, such as that of `calls` in `calls += 1`. Load and store share it."""
    kept = [x for x in listing if x.opname != "SWAP"]
    return {
        store.positions
        for operator, store in itertools.pairwise(kept)
        if operator.opname == "BINARY_OP" and operator.argrepr.endswith("=")
        if store.positions and store.positions.col_offset is not None
    }


def _effect_of(
    instruction: dis.Instruction, is_dpt: bool
) -> tuple[Callable[..., Depth | None] | None, int]:
    name = instruction.opname.replace("_FORWARD_IF", "_IF").replace("_BACKWARD_IF", "_IF")
    if name == "CALL_INTRINSIC_1" or (name == "BINARY_OP" and instruction.argrepr in _EFFECTS):
        name = instruction.argrepr
    if name not in _EFFECTS and name.startswith(_ONLY_MOVES_REFERENCES):
        return None, 0
    effect, count = _EFFECTS.get(name, (Frame.operate, None))
    if is_dpt and effect in (Frame.load_global, Frame.compare_identity):
        return None, 0
    return effect, max(1 - stack_effect(instruction), 1) if count is None else count


def _argument_of(
    code: types.CodeType, instruction: dis.Instruction, before: list[dis.Instruction]
) -> Any:
    if instruction.opname.endswith("DEREF"):
        return instruction.arg, instruction.argval
    if instruction.opname == "CALL":  # until Python 3.13, keywords are named just before
        last = next(x for x in reversed(before) if x.opname != "PRECALL")
        return code.co_consts[last.arg or 0] if last.opname == "KW_NAMES" else ()
    return instruction.argval
