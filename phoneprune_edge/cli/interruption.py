"""Ctrl-C and termination as an exception, so that half-written output is removed."""

import signal
import sys
import threading
from _thread import interrupt_main
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_REPEAT_SECONDS = 0.1


@contextmanager
def raise_on_interrupt() -> Iterator[None]:
    """Python drops an exception that lands in a finalizer, so it is raised until it propagates."""
    is_active = True

    def repeat_interrupt() -> None:
        if is_active:
            _signal_main_thread()

    def raise_interrupt(*_: object) -> None:
        if is_active and not _is_unwinding(sys.exception()):
            timer = threading.Timer(_REPEAT_SECONDS, repeat_interrupt)
            timer.daemon = True
            timer.start()
            raise KeyboardInterrupt

    def report_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
        if not _is_unwinding(unraisable.exc_value):
            sys.__unraisablehook__(unraisable)

    signal.signal(signal.SIGTERM, raise_interrupt)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # as it is for a shell's background job
        signal.signal(signal.SIGINT, raise_interrupt)
    sys.unraisablehook = report_unraisable
    try:
        yield
    finally:
        is_active = False


@contextmanager
def defer_first_interrupt() -> Iterator[Callable[[], bool]]:
    """Yield a function that returns whether SIGINT or SIGTERM has arrived.

    The first signal raises nothing and restores the handlers, so a second one interrupts.
    """
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    handlers = {
        number: handler for number, handler in handlers.items() if handler != signal.SIG_IGN
    }
    is_interrupted = False

    def restore_handlers() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def record_interrupt(*_: object) -> None:
        nonlocal is_interrupted
        is_interrupted = True
        restore_handlers()

    for number in handlers:
        signal.signal(number, record_interrupt)
    try:
        yield lambda: is_interrupted
    finally:
        restore_handlers()


def _signal_main_thread() -> None:
    if hasattr(signal, "pthread_kill"):  # unlike interrupt_main, it also ends a blocking read
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    else:
        interrupt_main(signal.SIGTERM)


def _is_unwinding(error: BaseException | None) -> bool:
    return isinstance(error, KeyboardInterrupt) or bool(error and _is_unwinding(error.__context__))
