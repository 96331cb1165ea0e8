"""The text of a bundle's files. Nothing from the model reaches C but numbers and identifiers, and
Python gets its names as literals."""

import hashlib
import math
import re
from collections.abc import Iterator, Sequence

from tvm.target import Target

from ...arena import ALIGNMENT
from ...files import MARK
from .. import cpu
from .entry import Entry
from .memory import Memory, thread_group_bytes
from .names import cmake_target, python_module
from .ports import Ports
from .stages import Stage
from .templates import filled, indented

FIXED_FORMAT, OPEN_FORMAT, SEVERAL_FORMAT = 1, 2, 3
"""The header's version. The second is only for a model whose `run` can report on its sizes, and the
third only for one with several shapes, which may report so too."""
SHAPE_HEADING = "/* Shape "
"""In a header of the third format, this begins the inputs and outputs of each shape."""
WITH_PRECISION = ", with the precision "
"""In the library's own description of itself, if it was compiled with one."""
_TOO_LARGE = "a size inside the model is above the --capacity that the bundle was compiled with"


def files(
    name: str, memory: Memory, symbols: dict[Stage, str], target: Target, precision: str | None
) -> dict[str, str]:
    """The text of each file, by its name."""
    programs, threads = memory.programs, memory.threads
    is_several = len(programs) > 1
    entries = [
        Entry(name, f"_{number}" if is_several else "", program, memory.offsets)
        for number, program in enumerate(programs)
    ]
    open_ports = [port for program in programs for port in program.ports.all if port.open_axes]
    is_open = bool(open_ports) or any(program.sizes.is_capped for program in programs)
    counts = {"name": name, "NAME": name.upper(), "shapes": len(entries)}
    fields = counts | {
        "mark": MARK,
        "format": SEVERAL_FORMAT if is_several else OPEN_FORMAT if is_open else FIXED_FORMAT,
        "several_shapes": filled("several_shapes.h", counts) if is_several else "",
        "open_outputs": filled("open_outputs.h", {}).rstrip() if is_open else "",
        "cmake_target": cmake_target(name),
        "triple": _plain(cpu.triple(target)),
        "unsupported_cpu": _unsupported_cpu(target),
        "too_large": _TOO_LARGE,
        "threads": threads,
        "arena_bytes": memory.arena_bytes,
        "thread_group_bytes": thread_group_bytes(threads) - ALIGNMENT,
        "inputs": len(programs[0].ports.inputs),
        "port_count": len(programs[0].ports.all),
        "most_rank": max([1, *(len(port.shape) for port in open_ports)]),
        "functions": " ".join(entry.function for entry in entries),
        "exports": " ".join(f"{entry.function};" for entry in entries),
        "prototypes": "\n".join(f"{entry.prototype()};" for entry in entries),
        "sizes": "\n".join(_sizes(entries)),
        "ports": indented(line for entry in entries for line in entry.example_ports()),
        "cases": indented(f"case {i}: return {e.example_call()};" for i, e in enumerate(entries)),
        "python_shapes": indented(line for each in programs for line in _in_python(each.ports)),
        "stages": "\n".join(_declarations(symbols)),
        "entries": "\n".join(entry.definition(symbols) for entry in entries),
    }
    # By this the Python module knows a library that takes the arguments which it passes.
    digest = hashlib.sha256(filled("model.h", fields).encode()).hexdigest()
    origin = f"{MARK}, for the header {digest[:16]}"
    fields["origin"] = origin + (f"{WITH_PRECISION}{precision}" if precision else "")
    names = {
        "model.h": f"{name}.h",
        "example.c": f"{name}_example.c",
        "model.py": f"{python_module(name)}.py",
        "model.cmake": f"{name}.cmake",
        **{same: same for same in ("run.c", "Makefile", "CMakeLists.txt", "exports.map")},
    }
    texts = {new: filled(old, fields) for old, new in names.items()}
    # No bundle's own header has a hyphen in its name.
    return texts | {"model-weights.h": memory.weights.source(name)}


def _plain(text: str) -> str:
    """From a profile, for a string in C or Python."""
    return re.sub(r"[^\w.+-]", "_", text, flags=re.ASCII)


def _unsupported_cpu(target: Target) -> str:
    model = _plain(str(target.attrs.get("mcpu") or cpu.architecture(target)))
    features = f" ({', '.join(needed)})" if (needed := cpu.features(target)) else ""
    return (
        f"this CPU lacks instructions that the bundle was compiled for, those of {model}{features}"
    )


def _sizes(entries: Sequence[Entry]) -> Iterator[str]:
    if len(entries) == 1:
        yield from entries[0].sizes()
        return
    for number, entry in enumerate(entries):
        yield from ("", f"{SHAPE_HEADING}{number}, for {entry.function}. */", *entry.sizes())
    yield from ("", "/* An array of so many elements has room for any of the shapes. */")
    for ports in zip(*(entry.ports for entry in entries), strict=True):
        most = max(math.prod(port.shape) for port in ports)
        yield f"#define {entries[0].macro(ports[0], 'MAX_COUNT')} {most}"


def _declarations(symbols: dict[Stage, str]) -> Iterator[str]:
    for stage, symbol in symbols.items():
        buffers = "const void *, " * (len(stage.shared) + len(stage.private))
        sizes = "".join(f"{size.ty.dtype}_t, " for size in stage.sizes)
        yield f"int {symbol}({buffers}{sizes}int, int);"


def _in_python(ports: Ports) -> Iterator[str]:
    yield "Shape("
    for kind, each in ("inputs", ports.inputs), ("outputs", ports.outputs):
        yield f"    {kind}=("
        yield from (f"        Tensor{(p.name, p.dtype, p.shape, p.open_axes)!a}," for p in each)
        yield "    ),"
    yield "),"
