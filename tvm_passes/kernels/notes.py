"""A profile's settings that TVM has no key for. They travel in a target's free-form `model`."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl, urlencode

from tvm.target import Target


def with_notes(options: dict[str, Any], facts: Mapping[str, Any]) -> dict[str, Any]:
    return options | ({"model": urlencode(facts)} if facts else {})


def notes(target: Target) -> dict[str, str]:
    return dict(parse_qsl(str(target.attrs.get("model", ""))))
