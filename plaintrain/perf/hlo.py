"""What a compiled step does, read from its text: its instructions, and its collectives."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

_COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "collective-permute", "all-to-all")
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z0-9-]*)\(([^)]*)")
_CALLED = re.compile(
    r"(?:calls|body|true_computation|false_computation)=%([\w.-]+)|branch_computations=\{(.*?)\}"
)


class Operation(NamedTuple):
    """One instruction of the step."""

    name: str
    result: str  # its shape
    kind: str
    inputs: list[str]  # names
    line: str
    caller: str  # the name of the computation that it is in
    times: int = 1  # how often a step runs it

    @property
    def cycles(self) -> int:
        """Over all times. The compiler gives none for kernels, collectives, gathers or scatters."""
        estimate = re.search(r'"estimated_cycles":"(\d+)"', self.line)
        return int(estimate[1]) * self.times if estimate else 0

    @property
    def called(self) -> list[str]:
        """The computations inside a fusion, a loop or a choice."""
        return re.findall(r"[\w.-]+", " ".join(map("".join, _CALLED.findall(self.line))))


Program = dict[str, dict[str, Operation]]  # by computation, of which one is "entry", and by name


def parse(text: str) -> Program:
    """The instructions of a compiled step's `as_text()`."""
    program: Program = {}
    for entry, name, body in re.findall(r"(?ms)^(ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)\n\}$", text):
        found = program["entry" if entry else name] = {}
        for line in re.split(r"\n(?=  (?:ROOT )?%)", body):  # A kernel's has line breaks in it.
            if m := _INSTRUCTION.match(line):
                inputs = re.findall(r"%([\w.-]+)", m[4])
                found[m[1]] = Operation(m[1], m[2], m[3], inputs, line, name)
    return program


def trips(program: Program, op: Operation) -> int:
    """How often `op` runs what it calls. A loop whose trips follow from the data counts once."""
    if known := re.search(r'known_trip_count":\{"n":"(\d+)', op.line):
        return int(known[1])
    if not (loop := re.search(r"condition=%([\w.-]+)", op.line)):
        return 1
    # A scan counts from 0 up to the one constant in its condition.
    condition = "\n".join(each.line for each in program[loop[1]].values())
    limits = re.findall(r"= s32\[\]\S* constant\((\d+)\)", condition)
    return int(limits[0]) if len(limits) == 1 else 1


def operations(text: str) -> Iterator[Operation]:
    """Every instruction, through loops, branches and fusions."""
    program = parse(text)

    def inside(name: str, times: int) -> Iterator[Operation]:
        for op in program[name].values():
            yield op._replace(times=times)
            for called in op.called:
                yield from inside(called, times * trips(program, op))

    return inside("entry", 1)


def arrays(shape: str) -> list[tuple[float, list[int]]]:
    """For each array of `shape`, the bytes of a number and the lengths of its axes."""
    found = re.findall(r"(?:pred|(?:bf|[fsu])(\d+)\w*)\[([\d,]*)\]", shape)
    return [(int(bits or 8) / 8, [*map(int, re.findall(r"\d+", axes))]) for bits, axes in found]


def size(shape: str) -> float:
    """In bytes."""
    return sum(width * math.prod(axes) for width, axes in arrays(shape))


def collectives(text: str) -> dict[str, tuple[int, int]]:
    """For each kind, how many a step has, and the bytes of their results on one device."""
    counts, sizes, seen = Counter[str](), Counter[str](), set()
    for op in operations(text):
        kind = op.kind.removesuffix("-done")  # Its "-start" has the operands in its shape too.
        if kind not in _COLLECTIVES:
            continue
        # One that overlaps with other work is written out in each fusion that it runs beside.
        if chain := re.search(r'chain_id="(\d+)"', op.line):
            if chain[1] in seen:
                continue
            seen.add(chain[1])
        if op.caller.startswith("all-reduce-scatter"):  # How the TPU compiler spells one.
            kind = "reduce-scatter"
        counts[kind] += op.times
        sizes[kind] += op.times * int(size(op.result))
    return {kind: (counts[kind], sizes[kind]) for kind in _COLLECTIVES if kind in counts}
