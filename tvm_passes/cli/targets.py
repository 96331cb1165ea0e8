"""`tvm-passes targets`"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import tvm
from tvm.target import Target

from ..deploy import cpu, device, nvcc, profile, toolchain
from ..errors import Error
from . import output


def targets() -> None:
    rows = []
    missing: dict[str, list[str]] = {}

    def answer(name: str, ask: Callable[[], str]) -> str:
        try:
            return ask()
        except Error as error:
            missing.setdefault(str(error), []).append(name)
            return "no"

    for name in profile.shipped():
        target = profile.resolve(name)
        answers = (answer(name, partial(ask, target)) for ask in (_compiler, _runner))
        rows.append((name, *answers, profile.read(name)["description"]))
    output.table(("Target", "Builds with", "Runs here", "For"), rows)
    for problem, names in missing.items():
        output.say(f"{', '.join(names)}: {problem}")


def _compiler(target: Target) -> str:
    nvcc.check_version(target)
    return toolchain.find(target).name


def _runner(target: Target) -> str:
    if cpu.runs_here(target):
        if target.kind.name == "llvm" or tvm.cuda().exist:
            return "yes"
        raise Error("this machine has no CUDA device")
    device.emulator(target)
    return "emulated"
