"""Target profiles: short TOML files that name a CPU, and perhaps a GPU beside it."""

from __future__ import annotations

import difflib
import os
import re
import tomllib
from collections.abc import Iterable
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

from tvm.target import Target, codegen

from ..errors import Error, reported_as
from ..kernels.cuda.gpu import TENSOR_CORES_SINCE, capability
from ..kernels.notes import with_notes
from . import cpu, driver, this_cpu

FORMAT = 1
_KEYS = {
    "format": int,
    "description": str,
    "triple": str,
    "cpu": str,
    "features": list,
    "cores": int,
    "l2_kb": int,
    "winograd": bool,
    "gpu": str,
    "multiprocessors": int,
    "cuda": int,
    "tensor_cores": bool,
    "cuda_graph": bool,
    "cc": str,
    "qemu_cpu": str,
}
_KINDS = {
    bool: "true or false",
    int: "a whole number",
    str: "a string in quotes",
    list: "a list of strings",
}
_MOST = {"cores": 1024, "l2_kb": 1 << 20, "multiprocessors": 1024, "cuda": 99}
_LONGEST = 1 << 16
_NOTES = ("l2_kb", "winograd", "cc", "qemu_cpu")
_GPU_NOTES = ("multiprocessors", "cuda", "tensor_cores", "cuda_graph")
_ABSENT_GPU = "sm_90"
"""What "native" means on a machine that has none."""


def shipped() -> dict[str, Traversable]:
    files = (resources.files("tvm_passes") / "targets").iterdir()
    return dict(sorted((file.name.removesuffix(".toml"), file) for file in files))


def target(profile: str | os.PathLike[str]) -> Target:
    """A profile, given by its name or its path, as a TVM target."""
    return resolve(profile)


def resolve(target: str | os.PathLike[str] | Target) -> Target:
    """A target from a shipped profile's name, from a profile's path, or as it is."""
    if isinstance(target, Target):
        if target.kind.name not in ("llvm", "cuda"):
            raise Error(f"only llvm and cuda targets are supported, not {target.kind.name}")
        return target
    if not isinstance(target, str | os.PathLike):
        raise Error(f"target must be a name, a path or a tvm.target.Target, not {target!r}")
    profile = read(label := os.fspath(target))
    try:
        _check_keys(profile)
        return _target(profile)
    except Error as error:
        raise Error(f"the profile {label} {error}") from None


def read(label: str) -> dict[str, Any]:
    known, path = shipped(), Path(os.path.expanduser(label))
    if label not in known and not os.path.exists(path):
        raise Error(
            f"target {label!r} is neither a file nor one of {', '.join(known)}"
            + _nearest(label, known)
        )
    problem = f"cannot read the profile {label} as TOML in UTF-8"
    with reported_as(problem), known.get(label, path).open("r", encoding="utf-8-sig") as file:
        text = file.read(_LONGEST + 1)
    if len(text) > _LONGEST:
        raise Error(f"{label} is over {_LONGEST} characters, too large to be a profile")
    with reported_as(problem):
        try:
            return tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            # Escaped, the line shows a curly quote or a no-break space for what it is.
            lines = (text.split("\n")[int(n) - 1] for n in re.findall(r"at line (\d+)", str(error)))
            raise ValueError(": ".join([str(error), *map(ascii, lines)])) from None


def _nearest(word: str, choices: Iterable[str]) -> str:
    found = difflib.get_close_matches(word.strip().lower(), sorted(choices), n=1, cutoff=0.4)
    return f"; did you mean {found[0]!r}?" if found else ""


def _check_keys(profile: dict[str, Any]) -> None:
    if profile.get("format", FORMAT) != FORMAT:
        raise Error(f"has format {profile['format']!r}; this release reads format = {FORMAT}")
    for key, value in profile.items():
        if key not in _KEYS:
            raise Error(
                f"has the unknown key {key!r}, not one of {', '.join(_KEYS)}" + _nearest(key, _KEYS)
            )
        if type(value) is not _KEYS[key]:
            raise Error(f"has {key} = {value!r}, but {key} must be {_KINDS[_KEYS[key]]}")
        if key in _MOST and value not in range(1, _MOST[key] + 1):
            raise Error(f"has {key} = {value}, which must be from 1 to {_MOST[key]}")
    if "format" not in profile:
        raise Error(f"has no format; this release reads format = {FORMAT}")
    if "cpu" not in profile:
        raise Error("names no cpu")


def _target(profile: dict[str, Any]) -> Target:
    options = _cpu(profile)
    if "cores" in profile:
        options["num-cores"] = profile["cores"]
    host = Target(with_notes(options, {key: profile[key] for key in _NOTES if key in profile}))
    if "gpu" in profile:
        return Target(_gpu(profile), host)
    if key := next((key for key in _GPU_NOTES if key in profile), None):
        raise Error(f"has {key}, which is for a GPU, and names no gpu")
    return host


def _gpu(profile: dict[str, Any]) -> dict[str, Any]:
    arch, facts = profile["gpu"], {key: profile[key] for key in _GPU_NOTES if key in profile}
    if arch == "native":
        arch = _ABSENT_GPU
        for first in driver.gpus()[:1]:
            arch = f"sm_{first.capability}"
            facts.setdefault("multiprocessors", first.multiprocessors)
    if not re.fullmatch(r"sm_\d{2,3}[af]?", arch):
        raise Error(
            f"names the gpu {arch!r}, which is no CUDA architecture like 'sm_87', nor 'native'"
        )
    if facts.get("tensor_cores") and capability(arch) < capability(TENSOR_CORES_SINCE):
        raise Error(
            f"has tensor_cores = true, which needs {TENSOR_CORES_SINCE} or later, not {arch}"
        )
    return with_notes({"kind": "cuda", "arch": arch}, facts)


def _cpu(profile: dict[str, Any]) -> dict[str, Any]:
    """TVM only logs a CPU or a feature that it does not know, and crashes on such a triple."""
    triple = cpu.canonical(profile.get("triple", codegen.llvm_get_system_triple()))
    native = profile["cpu"] == "native"
    family, families = cpu.family(triple), list(map(str, codegen.llvm_get_targets()))
    if family not in families or not re.fullmatch(r"\w+(-[\w.]+)*", triple, re.ASCII):
        raise Error(
            f"has the triple {triple!r}, unknown to this TVM's LLVM" + _nearest(family, families)
        )
    options: dict[str, Any] = {"kind": "llvm", "mtriple": triple}
    name = codegen.llvm_get_system_cpu() if native else profile["cpu"]
    names = list(map(str, codegen.llvm_get_cpu_archlist(Target(options))))
    if name not in names:
        nearest = _nearest(name, [*names, "native"])
        raise Error(f"names the cpu {name!r}, unknown for {triple!r}{nearest}")

    features = _features(profile.get("features", []), options, names)
    options["mcpu"] = name
    if native:
        features = [f"-{f}" for f in this_cpu.lacking(cpu.features(Target(options)))] + features
    if features:
        options["mattr"] = features
    # Left to itself, TVM passes floats as no Linux on these CPUs does.
    if family == "arm":
        # With no vendor, LLVM takes the ABI for the system. It then converts and divides 64-bit
        # integers with helpers that no C compiler for that ABI has.
        options["mtriple"] = re.sub(r"^([^-]+)-linux", r"\1-unknown-linux", triple)
        options["mfloat-abi"] = "hard" if triple.endswith("hf") else "soft"
    if family == "riscv64":
        options["mabi"] = "lp64d"
        if not codegen.target_has_features("d", Target(options)):
            raise Error("lacks the feature '+d', which Linux on RISC-V needs")
    return options


def _features(given: list[Any], options: dict[str, Any], cpus: list[str]) -> list[str]:
    """Each with its sign."""
    targets = (Target(options | {"mcpu": name}) for name in (cpus if given else ()))
    known = {str(f) for each in targets for f in codegen.llvm_get_cpu_features(each)}
    for feature in given:
        if not isinstance(feature, str) or not re.fullmatch(r"[+-]?\w[\w.-]*", feature):
            raise Error(f"has {feature!r} in its features, each of which must be like '+neon'")
        if (name := feature.lstrip("+-")) not in known:
            raise Error(
                f"has the feature {name!r}, which no CPU for {options['mtriple']!r} has"
                + _nearest(name, known)
            )
    return [feature if feature[0] in "+-" else f"+{feature}" for feature in given]
