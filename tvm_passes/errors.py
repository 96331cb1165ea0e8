"""The one exception that users see."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager


class Error(Exception):
    """Bad input: a model, a target, a file or an argument. The message names the cause."""

    __module__ = "tvm_passes"


@contextmanager
def reported_as(what: str) -> Iterator[None]:
    """Turn a failure inside TVM, ONNX or another library into one line that begins with `what`."""
    try:
        yield
    except Error:
        raise
    except MemoryError as error:
        raise Error(f"{what}: out of memory") from error
    except Exception as error:
        detail = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
        detail = textwrap.shorten(detail, 400, placeholder=" ...") or type(error).__name__
        raise Error(f"{what}: {detail}") from error


@contextmanager
def short_of_memory(what: str) -> Iterator[None]:
    """Around work whose other failures are reported where they arise."""
    try:
        yield
    except MemoryError:
        with reported_as(what):
            raise


def root_cause(error: BaseException) -> BaseException:
    return root_cause(error.__cause__) if error.__cause__ else error
