"""The Relay passes. Only the names below are public."""

from typing import TYPE_CHECKING

from .. import installed

if TYPE_CHECKING or installed.HAS_RELAY:
    from .composites import patterns
    from .context import Instrument, PassContext
else:
    Instrument = installed.unavailable("tvm_passes.relay.Instrument")
    PassContext = installed.unavailable("tvm_passes.relay.PassContext")
    patterns = installed.unavailable("tvm_passes.relay.patterns")

__all__ = ["Instrument", "PassContext", "patterns"]
