"""The shapes that `--input-shape` and `--input` give a model, and the arrays to try each on."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from .. import limits
from ..compare.accuracy import seeded
from ..errors import Error
from ..signature import Signature
from . import arrays
from .settings import Settings

T = TypeVar("T")
Arrays = dict[str, np.ndarray]
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Example:
    """Every input, checked, for one set of shapes."""

    signature: Signature
    arrays: Arrays
    is_seeded: bool
    """Whether any is seeded noise, because no file was given for it."""


def shapes_of(signature: Signature) -> Shapes:
    """Those that are fixed."""
    return {port.name: port.guess() for port in signature.inputs if port.is_fixed}


def shown(signature: Signature) -> str:
    return _shown(shapes_of(signature))


def _shown(shapes: Shapes) -> str:
    """As `--input-shape` takes them."""
    return " ".join(f"{name}={','.join(map(str, shape))}" for name, shape in shapes.items())


def paths(settings: Settings) -> Iterator[Path]:
    """What `--input` may name. The inputs' names are not known, so it can begin after any `=`."""
    for text in settings.files or ():
        for count in range(text.count("=") + 1):
            yield Path(os.path.expanduser(text.split("=", count)[-1]))


def signatures(declared: Signature, settings: Settings) -> list[Signature]:
    """`declared` with each set of shapes that the options give it. A lone one may be open."""
    return [*_shaped([declared], settings)]


def one_signature(command: str, declared: Signature, settings: Settings) -> Signature:
    first, *others = signatures(declared, settings)
    if others:
        raise Error(f"{command} takes one shape for each input, and {1 + len(others)} are given")
    return first


def examples(known: Sequence[Signature], settings: Settings) -> list[Example]:
    """`known` is a model's one signature, which the options fix, or the several of a library, from
    which they pick."""
    found = []
    for signature, given in _shaped(known, settings).items():
        signature.require_fixed()
        rng = np.random.default_rng(0)
        values = {
            p.name: given[p.name] if p.name in given else seeded(p, rng) for p in signature.inputs
        }
        checked = dict(zip(values, signature.arrays(values), strict=True))
        found.append(Example(signature, checked, len(given) < len(values)))
    return found


def _shaped(known: Sequence[Signature], settings: Settings) -> dict[Signature, Arrays]:
    """The distinct signatures that the options ask for, each with the arrays that are for it."""
    names = [port.name for port in known[0].inputs]
    files = _by_name("--input", settings.files, names, arrays.read)
    sizes = _by_name("--input-shape", settings.shapes, names, lambda t, to: {to[0]: _shape(t)})
    found: dict[Signature, Arrays] = {}
    for shapes, given in _sets(sizes, files):
        for signature in _matching(known, shapes, given):
            earlier = found.setdefault(signature, given)
            if twice := [name for name in given if given[name] is not earlier.get(name)]:
                raise Error(f"--input is given twice for {twice[0]!r}, with the same shapes")
    if len(found) > 1:
        for signature in found:
            signature.require_fixed()
    return found


def _sets(
    sizes: Mapping[str, list[tuple[int, ...]]], files: Mapping[str, list[np.ndarray]]
) -> Iterator[tuple[Shapes, Arrays]]:
    """The k-th of each input's go together, and one that is given once holds for all. But one file
    for an input that has several shapes is only for those that it fits."""
    counts = {f"--input-shape for {name!r}": len(each) for name, each in sizes.items()}
    counts |= {f"--input for {name!r}": len(each) for name, each in files.items()}
    count = max(counts.values(), default=1)
    if count > limits.SHAPES:
        raise Error(f"{count} sets of shapes are over the limit of {limits.SHAPES}")
    if set(counts.values()) - {1, count}:
        listed = " and ".join(f"{n} of {what}" for what, n in counts.items() if n > 1)
        raise Error(f"there are {listed}: give each once, or as often as the others")
    lone = {name for name, each in files.items() if len(each) == 1 < len(sizes.get(name, ()))}
    for name in lone:
        if (shape := files[name][0].shape) not in sizes[name]:
            raise Error(f"--input for {name!r} has the shape {shape}, which no --input-shape has")
    for k in range(count):
        shapes = {name: each[k % len(each)] for name, each in sizes.items()}
        given = {name: each[k % len(each)] for name, each in files.items()}
        yield shapes, {n: x for n, x in given.items() if n not in lone or x.shape == shapes[n]}


def _matching(known: Sequence[Signature], shapes: Shapes, given: Arrays) -> list[Signature]:
    of_files = {name: x.shape for name, x in given.items()}
    if len(known) == 1:
        return [known[0].with_shapes(shapes).with_shapes(of_files)]
    for name in shapes.keys() & of_files.keys():
        if shapes[name] != of_files[name]:
            raise Error(f"input {name!r} must have the shape {shapes[name]}, not {of_files[name]}")
    wanted = shapes | of_files
    if not (found := [each for each in known if wanted.items() <= shapes_of(each).items()]):
        listed = " and ".join(map(shown, known))
        raise Error(f"the library was not compiled for {_shown(wanted)}, but for {listed}")
    return found


def _split(flag: str, text: str, names: Sequence[str]) -> tuple[Sequence[str], str]:
    """The inputs that `[NAME=]VALUE` is for, and the value. Both parts may hold an `=`, so the
    model's names decide where."""
    if matches := [name for name in names if text.startswith(f"{name}=")]:
        name = max(matches, key=len)
        return [name], text.removeprefix(f"{name}=")
    is_for_all = len(names) == 1 or (flag == "--input" and arrays.is_archive(text))
    if is_for_all and ("=" not in text or Path(text).exists()):
        return names, text
    raise Error(f"{flag} {text} names no input; the model's inputs are {names}")


def _by_name(
    flag: str,
    texts: Sequence[str] | None,
    names: Sequence[str],
    read: Callable[[str, Sequence[str]], dict[str, T]],
) -> dict[str, list[T]]:
    values: dict[str, list[T]] = {}
    for text in texts or ():
        inputs, rest = _split(flag, text, names)
        for name, value in read(rest, inputs).items():
            values.setdefault(name, []).append(value)
    return values


def _shape(text: str) -> tuple[int, ...]:
    try:
        sizes = text.strip("()[], ").replace("x", ",")
        return tuple(map(int, sizes.split(","))) if sizes else ()
    except ValueError:
        raise Error(f"--input-shape takes sizes such as 1,3,224,224, not {text!r}") from None
