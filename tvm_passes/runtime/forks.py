"""A fork waits for the work that it must not cut in half.

The child has none of the other threads. A lock that one of them held, within LLVM, TVM, the
system's loader or an import, would stay locked there for good.
"""

import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_LONGEST_WAIT = 300
"""Seconds. Another package may have taken, for the fork, a lock that a build needs."""


class _Gate:
    def __init__(self) -> None:
        self.changed, self.forks = threading.Condition(), 0
        self.inside: list[int] = []

    def before_fork(self) -> None:
        self.changed.acquire()
        self.forks += 1
        self.changed.wait_for(
            lambda: not self.inside or threading.get_ident() in self.inside, _LONGEST_WAIT
        )

    def in_parent(self) -> None:
        self.forks -= 1
        self.changed.notify_all()
        self.changed.release()

    def in_child(self) -> None:
        self.changed, self.forks = threading.Condition(), 0
        self.inside = [thread for thread in self.inside if thread == threading.get_ident()]


_gate = _Gate()
# The last to register is the first to be called. So `logging` and `concurrent.futures` are imported
# by now, and do not hold their own locks, which a build takes, while we wait for it.
os.register_at_fork(
    before=_gate.before_fork, after_in_parent=_gate.in_parent, after_in_child=_gate.in_child
)


@contextmanager
def unforked() -> Iterator[None]:
    """Any number of threads may be inside at once. Take other locks inside it, never around it."""
    thread = threading.get_ident()
    with _gate.changed:
        _gate.changed.wait_for(lambda: not _gate.forks or thread in _gate.inside)
        _gate.inside.append(thread)
    try:
        yield
    finally:
        with _gate.changed:
            _gate.inside.remove(thread)
            _gate.changed.notify_all()
