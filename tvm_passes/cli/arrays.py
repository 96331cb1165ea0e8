"""The values of inputs, from `.npy` and `.npz` files."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..errors import Error, reported_as


def is_archive(path: str) -> bool:
    return path.lower().endswith(".npz")


def read(path: str, names: Sequence[str]) -> dict[str, np.ndarray]:
    """What the file holds for the inputs `names`. A `.npy` file is for one."""
    kind = ".npz" if is_archive(path) else ".npy"
    problem = f"cannot read {path} as a {kind} file"
    with reported_as(problem), Path(path).expanduser().open("rb") as file:
        if not is_archive(path):
            return {names[0]: np.lib.format.read_array(file)}
        with np.lib.npyio.NpzFile(file) as archive:
            keys = keys_for(path, archive.files, names)
            return {name: np.asarray(archive[key]) for name, key in keys.items()}


def keys_for(path: str, keys: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    """Which array is which input. Others, such as labels, may lie beside a full set of inputs."""
    found = {name: name for name in names if name in keys}
    if keys and len(found) in (len(names), len(keys)):
        return found
    # `np.savez(file, x, y)` numbers its arrays.
    is_numbered = list(keys) == [f"arr_{i}" for i in range(len(names))]
    if is_numbered or len(keys) == len(names) == 1:
        return dict(zip(names, keys, strict=True))
    raise Error(f"{path} holds {list(keys)}, where arrays named {list(names)} are wanted")
