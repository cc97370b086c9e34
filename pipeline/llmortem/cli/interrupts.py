"""Ctrl-C and SIGTERM: one line, and the exit code that a shell would give."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import typer

from llmortem.cli.alerts import say

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def stopping_cleanly(message: str) -> Iterator[None]:
    """Let either signal unwind the work, whatever error polars, DuckDB or a child process then makes of it."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    # A library may turn the signal into an error of its own. Python writes its number here whatever happens to it.
    received, sent = os.pipe()
    for end in (received, sent):
        os.set_blocking(end, False)
    earlier_descriptor = signal.set_wakeup_fd(sent)
    earlier_handlers = {number: signal.signal(number, signal.default_int_handler) for number in _SIGNALS}
    # A library may also swallow it, and have Python print it as a traceback.
    earlier_hook = sys.unraisablehook
    sys.unraisablehook = lambda lost: None if lost.exc_type is KeyboardInterrupt else earlier_hook(lost)
    try:
        yield
    finally:
        sys.unraisablehook = earlier_hook
        for number, handler in earlier_handlers.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(earlier_descriptor)
        numbers = []
        with suppress(BlockingIOError):
            numbers = [number for number in os.read(received, 4096) if number in _SIGNALS]
        os.close(received)
        os.close(sent)
        if numbers:
            say(f"llmortem: {message}")
            raise typer.Exit(128 + numbers[0]) from None
