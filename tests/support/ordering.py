"""What a kernel touches before its dependent-launch wait, read from its Triton IR.

A chained kernel starts while the launch before it still runs. Until its wait it must write nothing, and read nothing
that that launch writes. Launches before that one are over, as each lets its successor start only after its own wait.
"""

import functools
import itertools
import re
from dataclasses import dataclass, field

from bench.support.compile import Launch, Pointer

_VALUE = r"%[\w$.-]+"
_READS = re.compile(r"tt\.load|ttg\.async_copy_global_to_local")
_WRITES = re.compile(r"tt\.store|tt\.atomic_")


@dataclass
class Accesses:
    """Names of pointer arguments."""

    early_reads: set[str] = field(default_factory=set)
    early_writes: set[str] = field(default_factory=set)
    writes: set[str] = field(default_factory=set)
    ends_early: bool = False  # some program returns, or lets its successor start, without having waited


@functools.cache
def accesses(ir):
    signature, *body = ir[ir.index("tt.func") :].splitlines()
    roots = {name: {name[1:]} for name in re.findall(rf"({_VALUE}): !tt\.ptr", signature)}
    found, waited = Accesses(), False
    waited_on_entry = {}  # of each block, over all the branches to it; loops are regions, so branches go forward
    waited_outside = []  # a wait inside a region does not hold once the region ends
    for line in map(str.strip, body):
        result, _, operation = line.partition(" = ") if line.startswith("%") else ("", "", line)
        operands = re.findall(_VALUE, operation)
        if line.startswith("}"):
            if not waited_outside:
                break
            waited = waited_outside.pop()
        if line.startswith("^") and not waited_outside:
            waited = waited_on_entry[re.match(r"\^\w+", line)[0]]
        elif line.startswith("cf."):
            for block in re.findall(r"\^\w+", line):
                waited_on_entry[block] = waited_on_entry.get(block, True) and waited
        elif "griddepcontrol.wait" in line:
            waited = True
        elif line.startswith("tt.return") or "griddepcontrol.launch_dependents" in line:
            found.ends_early |= not waited
        elif _WRITES.match(operation):
            found.writes |= roots[operands[0]]
            found.early_writes |= set() if waited else roots[operands[0]]
        elif _READS.match(operation):
            found.early_reads |= set() if waited else roots[operands[0]]
        else:
            for carried, initial in re.findall(rf"({_VALUE}) = ({_VALUE})", operation):
                roots[carried] = roots.get(initial, set())
            if "!tt.ptr" in operation:
                roots[result.partition(":")[0]] = set().union(*(roots.get(operand, ()) for operand in operands))
        if line.endswith("{"):
            waited_outside.append(waited)
    return found


def hazards(trace):
    """Every way in which the trace's launches break the rule, in words."""
    touched = {id(launch): accesses(launch.compile().compiled.asm["ttgir"]) for launch in trace.kernels}

    def allocations(launch, names):
        return {
            launch.arguments[name].allocation: name for name in names if isinstance(launch.arguments[name], Pointer)
        }

    found = set()
    for before, launch in itertools.pairwise([None, *trace.order]):
        if not (isinstance(launch, Launch) and launch.arguments.get("launch_pdl")):
            continue
        access = touched[id(launch)]
        if access.ends_early:
            found.add(f"{launch.name} has a path with no wait")
        found |= {f"{launch.name} writes `{name}` before its wait" for name in access.early_writes}
        if before is None:
            continue
        written = allocations(before, touched[id(before)].writes) if isinstance(before, Launch) else before.written
        for allocation, name in allocations(launch, access.early_reads).items():
            if allocation in written:
                found.add(f"{launch.name} reads `{name}` before its wait, while {before.name} writes it")
    return sorted(found)
