"""The text of a bundle's C files. Nothing from the model reaches it but numbers and identifiers."""

import math
import re
from collections.abc import Iterable, Iterator
from importlib import resources
from string import Template

from ...arena import ALIGNMENT, Block, aligned
from ...errors import Error
from ...files import MARK
from ...kernels.cpu.conv.transforms import weight_transform
from .stages import Stage
from .steps import Place, Port, Steps, View
from .weights import Constant, Weights

FORMAT = 1
_LONGEST_NAME = 48
_TAKEN = re.compile(
    r"\d.*|.{,2}|gcc|pthread|sched|atomic|errno|features|math|std.*|string|time|unistd"
)
"""Names that as a prefix, a header or a library would be invalid, or clash with the system's."""
_TYPES = {"float16": "uint16_t", "float32": "float", "float64": "double", "bool": "uint8_t"} | {
    f"{kind}{bits}": f"{kind}{bits}_t" for kind in ("int", "uint") for bits in (8, 16, 32, 64)
}


class _Template(Template):
    """Fields begin with `@@`, since a Makefile has its own use for `$`."""

    delimiter = "@@"


def _words(text: str) -> str:
    return "_".join(re.findall(r"[a-z0-9]+", text.lower()))[:_LONGEST_NAME].rstrip("_")


def identifier(text: str) -> str:
    """The name of a bundle, which begins each of its symbols."""
    name = _words(text)
    return f"model_{name}".rstrip("_") if _TAKEN.fullmatch(name) else name


def thread_group_bytes(threads: int) -> int:
    """Room at the arena's start for the thread group, and to align it. run.c checks the size."""
    return ALIGNMENT + aligned(512 + 32 * threads)


def files(
    name: str,
    program: Steps,
    symbols: dict[Stage, str],
    offsets: dict[Block, int],
    threads: int,
    arena_bytes: int,
) -> dict[str, str]:
    """The text of each file, by its name."""
    text = _Text(name, program, offsets)
    fields = {
        "mark": MARK,
        "format": FORMAT,
        "name": name,
        "NAME": name.upper(),
        "threads": threads,
        "arena_bytes": arena_bytes,
        "thread_group_bytes": thread_group_bytes(threads) - ALIGNMENT,
        "transformed_bytes": max(program.weights.transformed_bytes, 1),
        "inputs": len(program.inputs),
        "parameters": "".join(f",\n    {parameter}" for parameter in text.parameters()),
        "arguments": "".join(f", ports[{i}].data" for i in range(len(text.ports))),
        "sizes": "\n".join(text.sizes()),
        "ports": _indented(text.example_ports()),
        "stages": "\n".join(text.stages(symbols)),
        "steps": _indented(text.steps()),
        "transforms": _indented(_transforms(program.weights)),
    }
    names = {
        "model.h": f"{name}.h",
        "example.c": f"{name}_example.c",
        **{same: same for same in ("run.c", "Makefile", "exports.map")},
    }
    templates = resources.files(__package__) / "templates"
    return {
        new: _Template((templates / f"{old}.in").read_text("ascii")).substitute(fields)
        for old, new in names.items()
    }


def _indented(lines: Iterable[str]) -> str:
    return "\n".join(f"    {line}" for line in lines)


def _c_type(port: Port) -> str:
    if port.dtype not in _TYPES:
        raise Error(f"a C bundle has no type for {port.name!r}, which is {port.dtype}")
    return _TYPES[port.dtype]


def _constant(place: Constant) -> str:
    return f"{'transformed' if place.is_transformed else 'stored'} + {place.offset}"


def _transforms(weights: Weights) -> Iterator[str]:
    kinds = list(dict.fromkeys(filters.transforms for filters in weights.filters))
    for i, kind in enumerate(kinds):
        numbers = ", ".join(map(repr, weight_transform(kind).ravel().tolist()))
        yield f"static const double matrix{i}[] = {{{numbers}}};"
    for f in weights.filters:
        places = f"{_constant(f.transformed)}, {_constant(f.stored)}"
        sizes = *weight_transform(f.transforms).shape, f.depth, f.channels, f.width
        matrix = f"matrix{kinds.index(f.transforms)}"
        yield f"transform({places}, {matrix}, {', '.join(map(str, sizes))});"


class _Text:
    def __init__(self, name: str, program: Steps, offsets: dict[Block, int]) -> None:
        self.prefix, self.program, self.offsets = name.upper(), program, offsets
        self.ports = {
            port: f"{kind}{i}"
            for kind, ports in (("input", program.inputs), ("output", program.outputs))
            for i, port in enumerate(ports)
        }

    def address(self, place: Place) -> str:
        if isinstance(place, Port):
            return f"{self.ports[place]}_{_words(place.name)}".rstrip("_")
        if isinstance(place, Constant):
            return _constant(place)
        if isinstance(place, View):
            return f"memory + {self.offsets[place.block] + place.offset}"
        own = f" + thread * {aligned(place.size)}" if place.copies > 1 else ""
        return f"memory + {self.offsets[place]}{own}"

    def parameters(self) -> Iterator[str]:
        for port in self.ports:
            const = "const " if port in self.program.inputs else ""
            yield f"{const}{_c_type(port)} *{self.address(port)}"

    def sizes(self) -> Iterator[str]:
        for port, label in self.ports.items():
            yield f"/* {self.address(port)}: {port.dtype}, of shape {list(port.shape)} */"
            yield f"#define {self.prefix}_{label.upper()}_COUNT {math.prod(port.shape)}"

    def example_ports(self) -> Iterator[str]:
        for port, label in self.ports.items():
            size = f"{self.prefix}_{label.upper()}_COUNT * sizeof({_c_type(port)})"
            yield f'{{"{self.address(port)}", {size}, NULL}},'

    def stages(self, symbols: dict[Stage, str]) -> Iterator[str]:
        for stage, symbol in symbols.items():
            yield f"int {symbol}({'const void *, ' * len(stage.func.params)}int, int);"
        for number, step in enumerate(self.program.steps):
            if isinstance(step.action, Stage):
                args = "".join(f"{self.address(place)}, " for place in step.places)
                yield f"static int step{number}(char *memory, int thread, int first, int count)"
                yield f"{{ return {symbols[step.action]}({args}first, count); }}"

    def steps(self) -> Iterator[str]:
        for number, step in enumerate(self.program.steps):
            places = ", ".join(map(self.address, step.places))
            if isinstance(step.action, Stage):
                yield f"if (share(group, step{number}, {step.action.tasks})) return fail(group);"
            elif step.action == "copy":
                yield f"memcpy({places}, {step.places[0].size});"
            else:
                yield {"if": f"if (*({places})) {{", "else": "} else {", "end": "}"}[step.action]
