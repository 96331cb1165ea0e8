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
    except Exception as error:
        detail = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
        detail = textwrap.shorten(detail, 400, placeholder=" ...") or type(error).__name__
        raise Error(f"{what}: {detail}") from error


def root_cause(error: BaseException) -> BaseException:
    return root_cause(error.__cause__) if error.__cause__ else error
