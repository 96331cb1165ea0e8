"""`compile --dump`: the IR after each phase, and each kernel's plan and assembly, as text files."""

from __future__ import annotations

import copy
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import tvm
from tvm.target import Target

from ._tvm import PrimFunc, tir
from .deploy import gpu, nvcc
from .deploy.bundle import stages
from .errors import Error
from .files import MARK, check_folder, replacing_files, temporary_folder
from .kernels.kernel import KernelCall

_LONGEST_NAME = 100


def _heading(name: str) -> str:
    """It has the file's own name, so that a copy which the user has made is not taken for ours."""
    text = f"{MARK} --dump as {name}"
    return f"# {text}\n" if name.endswith((".py", ".txt")) else f"/* {text} */\n"


class Dump:
    """Collects the files in memory, and writes them all at once."""

    def __init__(self, folder: Path) -> None:
        check_folder("a dump", folder, ())
        self.folder = folder
        self.texts: dict[str, str] = {}
        self._phases: dict[str, int] = {}
        self.prefix = ""

    def of_shape(self, number: int, count: int) -> Dump:
        """Adds to the same dump. Of several shapes, each has its number before its file names."""
        part = copy.copy(self)
        part.prefix = f"shape{number}-" if count > 1 else ""
        return part

    def phase(self, name: str, module: tvm.IRModule) -> None:
        """A phase that is run again, to fit a budget, replaces its earlier text."""
        number = self._phases.setdefault(name, len(self._phases) + 1)
        self.texts[f"{self.prefix}{number}-{name}.py"] = module.script()

    def kernels(
        self, module: tvm.IRModule, calls: Sequence[KernelCall], target: Target, for_bundle: bool
    ) -> None:
        """Each kernel is generated once more by itself: in a module, its parts have no names."""
        named = {var.name_hint: func for var, func in module.functions_items()}
        funcs = {name: func for name, func in named.items() if isinstance(func, tir.PrimFunc)}
        self.texts[f"{self.prefix}plans.txt"] = "".join(_plans(list(funcs), calls))
        for number, (name, func) in enumerate(sorted(funcs.items())):
            stem = name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}-{number}"
            for suffix, text in _code(name, func, target, for_bundle):
                self.texts[self.prefix + stem + suffix] = text

    def write(self) -> None:
        """In place of an earlier dump in the folder, whose other files are removed."""
        check_folder("a dump", self.folder, self.texts)
        with temporary_folder() as drafts:
            for name, text in self.texts.items():
                (drafts / name).write_text(f"{_heading(name)}{text}\n", "utf-8")
            replacing_files(self.folder, list(drafts.iterdir()))
        for path in self.folder.iterdir():
            if path.name in self.texts or not os.path.isfile(path):
                continue
            with suppress(OSError), path.open(errors="replace") as file:
                if file.readline(512) == _heading(path.name):
                    path.unlink()


@contextmanager
def dumping(folder: Path | None) -> Iterator[Dump | None]:
    """If the build fails, the phases that it finished are still written."""
    dump = Dump(folder.expanduser()) if folder else None
    try:
        yield dump
    except Error:
        if dump and dump.texts:
            with suppress(Error):
                dump.write()
        raise
    if dump:
        dump.write()


def _plans(names: Sequence[str], calls: Sequence[KernelCall]) -> Iterator[str]:
    """The claimed kernels in the order of their first calls, and then the others."""
    by_name = defaultdict(list)
    for call in calls:
        by_name[call.function].append(call)
    for name in filter(names.__contains__, dict.fromkeys([*by_name, *sorted(names)])):
        yield f"\n{name}\n"
        first = by_name[name][0] if by_name[name] else KernelCall(name, name, is_fallback=True)
        plan = first.plan or {
            "rule": "fallback" if first.is_fallback else "the importer's own loops"
        }
        for key, value in plan.items():
            shown = f"{value:,.0f}, estimated" if key == "cycles" else value
            yield f"  {key.replace('_', ' ')}: {shown}\n"
        yield from (f"  layers: {list(call.layers)}\n" for call in by_name[name] if call.layers)


def _code(name: str, func: PrimFunc, target: Target, for_bundle: bool) -> Iterator[tuple[str, str]]:
    """The suffix and the text of each file for a kernel."""
    if for_bundle:
        names = {stage: f"{name}_stage{i}" for i, stage in enumerate(stages.split(func))}
        built = stages.generate(names, target)
    else:
        built = tir.build(tvm.IRModule({name: func.with_attr("global_symbol", name)}), target)
    if not built.imports:
        yield ".s", built.inspect_source("s")
        return
    yield ".cu", (source := built.imports[0].inspect_source("cuda"))
    if nvcc.is_installed():
        yield ".ptx", nvcc.compiled("ptx", gpu.architecture(target), source.encode()).decode()
