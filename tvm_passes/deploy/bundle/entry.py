"""The C that runs a model on one set of input shapes, and that describes its inputs and outputs."""

import math
from collections.abc import Iterator, Sequence

from ...arena import Block, aligned
from ...errors import Error
from ...sizes import itemsize
from .names import words
from .ports import Port
from .sizes import Size
from .stages import Stage
from .steps import Place, Steps, View
from .templates import filled, indented
from .weights import Constant

_TYPES = {"float16": "uint16_t", "float32": "float", "float64": "double", "bool": "uint8_t"} | {
    f"{kind}{bits}": f"{kind}{bits}_t" for kind in ("int", "uint") for bits in (8, 16, 32, 64)
}
_STATEMENTS = {
    "copy": "memcpy({}, {}, {});",
    "if": "if (*({})) {{",
    "else": "}} else {{",
    "end": "}}",
    "set": "*(int64_t *)({}) = {};",
    "limit": "if ((uint64_t){} > {}) return finish(group, ENOBUFS);",
    "match": "if ({} != {}) return finish(group, EDOM);",
}


def _listed(numbers: Sequence[object]) -> str:
    return ", ".join(map(str, numbers))


def _c_type(port: Port) -> str:
    if port.dtype not in _TYPES:
        raise Error(f"a C bundle has no type for {port.name!r}, which is {port.dtype}")
    return _TYPES[port.dtype]


class Entry:
    """`suffix` ends the names of its function and its macros: `_0`, or nothing for a lone shape."""

    def __init__(self, name: str, suffix: str, program: Steps, offsets: dict[Block, int]) -> None:
        self.prefix, self.suffix, self.function = name.upper(), suffix, f"{name}_run{suffix}"
        self.program, self.offsets = program, offsets
        self.ports = {
            port: f"{kind}{i}"
            for kind, ports in (("input", program.ports.inputs), ("output", program.ports.outputs))
            for i, port in enumerate(ports)
        }

    def macro(self, port: Port, what: str) -> str:
        return f"{self.prefix}_{self.ports[port].upper()}_{what}"

    def address(self, place: Place) -> str:
        if isinstance(place, Port):
            return f"{self.ports[place]}_{words(place.name)}".rstrip("_")
        if isinstance(place, Size):
            return place.in_c(self.address)
        if isinstance(place, Constant):
            return place.address
        if isinstance(place, View):
            return f"memory + {self.offsets[place.block] + place.offset}"
        own = f" + thread * {aligned(place.size)}" if place.copies > 1 else ""
        return f"memory + {self.offsets[place]}{own}"

    def shape_of(self, port: Port) -> str:
        """The parameter that takes an output's true shape. No port's name has it in front."""
        return f"shape_of_{self.ports[port]}"

    def prototype(self) -> str:
        parameters = ["void *arena"]
        for port in self.ports:
            const = "const " if port in self.program.ports.inputs else ""
            shape = f", size_t {self.shape_of(port)}[{len(port.shape)}]" if port.open_axes else ""
            parameters.append(f"{const}{_c_type(port)} *{self.address(port)}{shape}")
        return f"int {self.function}(\n    " + ",\n    ".join(parameters) + ")"

    def sizes(self) -> Iterator[str]:
        for port in self.ports:
            most = f", at most {list(port.shape)}" if port.open_axes else ""
            yield f"/* {self.address(port)}: {port.dtype}, of shape {port.shown_shape}{most} */"
            values: dict[str, object] = {"COUNT": math.prod(port.shape)}
            for axis in port.open_axes:
                values[f"CAPACITY{axis if len(port.open_axes) > 1 else ''}"] = port.shape[axis]
            if self.suffix and port.shape and not port.open_axes:
                values["SHAPE"] = f"{{{_listed(port.shape)}}}"
            for what, value in values.items():
                yield f"#define {self.macro(port, what)}{self.suffix} {value}"

    def example_call(self) -> str:
        arguments = (
            f"ports[{i}].data, ports[{i}].shape" if port.open_axes else f"ports[{i}].data"
            for i, port in enumerate(self.ports)
        )
        return f"{self.function}({_listed(['arena', *arguments])})"

    def example_ports(self) -> Iterator[str]:
        yield "{"
        for port in self.ports:
            size = f"{self.macro(port, 'COUNT')}{self.suffix} * sizeof({_c_type(port)})"
            fields = [f'.name = "{self.address(port)}"', f".bytes = {size}"]
            if port.open_axes:
                fields += f".rank = {len(port.shape)}", f".capacity = {{{_listed(port.shape)}}}"
            yield f"    {{{_listed(fields)}}},"
        yield "},"

    def definition(self, symbols: dict[Stage, str]) -> str:
        fields = {
            "calls": "\n".join(self.calls(symbols)),
            "prototype": self.prototype(),
            "steps": indented(self.steps()),
        }
        return filled("entry.c", fields)

    def calls(self, symbols: dict[Stage, str]) -> Iterator[str]:
        for number, step in enumerate(self.program.steps):
            if isinstance(step.action, Stage):
                args = "".join(f"{self.address(place)}, " for place in step.places)
                name = f"step{number}{self.suffix}"
                yield f"static int {name}(char *memory, int thread, int first, int count)"
                yield f"{{ return {symbols[step.action]}({args}first, count); }}"

    def steps(self) -> Iterator[str]:
        for number, step in enumerate(self.program.steps):
            if isinstance(stage := step.action, Stage):
                shared = f"share(group, step{number}{self.suffix}, {stage.tasks})"
                yield f"if ({shared}) return finish(group, EDOM);"
            elif step.action == "give":
                yield from self.give(*step.places)
            else:
                yield _STATEMENTS[stage].format(*map(self.address, step.places))

    def give(self, port: Place, source: Place, *sizes: Place) -> Iterator[str]:
        assert isinstance(port, Port)
        shape, capacity = self.shape_of(port), f"(const size_t[]){{{_listed(port.shape)}}}"
        for axis, size in enumerate(sizes):
            yield f"{shape}[{axis}] = {self.address(size)};"
        given = self.address(port), self.address(source), itemsize(port.dtype), len(sizes)
        yield f"if (give({_listed(given)}, {shape}, {capacity})) error = EOVERFLOW;"
