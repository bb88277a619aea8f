"""Carries an error from a Spark task to the driver, as its own type and message."""

import builtins
import contextlib
import json
import re
from collections.abc import Iterator

ERROR_MARK = "jaxdl task error:"
_RAISED_AS_THEY_ARE = (
    *(ValueError, TypeError, KeyError, RuntimeError, FloatingPointError, MemoryError),
    *(OSError, FileNotFoundError, PermissionError, ImportError, ModuleNotFoundError),
)


def describe(error: BaseException) -> str:
    """One line from which the driver can raise the error again, as its nearest built-in type."""
    kind = next(k for k in type(error).__mro__ if getattr(builtins, k.__name__, None) is k)
    is_plain = kind is type(error) or type(error).__module__.startswith("jaxdl.data.")
    name = "" if is_plain else f"{type(error).__name__}: "
    return f"{ERROR_MARK} {json.dumps([kind.__name__, f'{name}{error}'])}"


@contextlib.contextmanager
def reporting_errors() -> Iterator[None]:
    """For a task. Spark wraps its errors in pages of Java's, where this mark finds them."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise RuntimeError(describe(error)) from error


@contextlib.contextmanager
def raising_reported_errors() -> Iterator[None]:
    """For the driver. Spark's own error stays attached as the cause."""
    try:
        yield
    except Exception as error:
        report = re.search(rf'{ERROR_MARK} (\["\w+", ".*"\])', str(error))
        if report is None:
            raise
        name, message = json.loads(report[1])
        kinds = {kind.__name__: kind for kind in _RAISED_AS_THEY_ARE}
        if name not in kinds:
            raise RuntimeError(f"{name}: {message}") from error
        raise kinds[name](message) from error
