"""The Relay passes. Only the names below are public."""

from typing import TYPE_CHECKING

from .. import _tvm

if TYPE_CHECKING or _tvm.HAS_RELAY:
    from .composites import patterns
    from .context import Instrument, PassContext
else:
    Instrument = _tvm.unavailable("tvm_passes.relay.Instrument")
    PassContext = _tvm.unavailable("tvm_passes.relay.PassContext")
    patterns = _tvm.unavailable("tvm_passes.relay.patterns")

__all__ = ["Instrument", "PassContext", "patterns"]
