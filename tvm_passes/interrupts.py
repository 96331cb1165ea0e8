"""Ctrl-C reaches the caller as a `KeyboardInterrupt`, whatever was running."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def interruptible() -> Iterator[None]:
    """TVM and PyTorch turn an exception in our callbacks into one of their own, or swallow it. So
    each signal that raises `KeyboardInterrupt` is noted, and raised again here."""
    is_main = threading.current_thread() is threading.main_thread()
    signals = signal.valid_signals() if is_main else ()
    watched = [n for n in signals if signal.getsignal(n) is signal.default_int_handler]
    noted = []

    def note(number: int, frame: FrameType | None) -> None:
        noted.append(number)
        raise KeyboardInterrupt

    try:
        for number in watched:
            signal.signal(number, note)
        yield
    except Exception:
        if not noted:
            raise
    finally:
        for number in watched:
            signal.signal(number, signal.default_int_handler)
    if noted:
        raise KeyboardInterrupt from None
