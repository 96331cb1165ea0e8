"""Names for specs, which an attribute in TVM's IR can hold. They last as long as the process."""

import hashlib
from typing import Any

_SPECS: dict[str, Any] = {}


def key_of(spec: Any) -> str:
    _SPECS[key := hashlib.sha256(repr(spec).encode()).hexdigest()[:24]] = spec
    return key


def spec_of(key: object) -> Any:
    """None for a key that another process made."""
    return _SPECS.get(str(key))
