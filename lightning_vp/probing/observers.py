"""Keeps signal handlers and other threads from meeting the module while a probe has it."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning_vp.probing.withheld import Withheld

#: Probes change settings of the whole process, so those of two fits must take turns.
_TURN = threading.RLock()
_SIGNALS = sorted(signal.valid_signals())
#: A scheduler's notice comes a minute or two before it ends the job, and the handler needs most of that.
_LONGEST_WAIT = 10.0


@contextmanager
def unobserved() -> Iterator[Callable[[], None]]:
    """Hold back signal handlers until the block has ended. Ctrl-C still interrupts it.

    Yields a function to call between passes, which ends the block if a signal has waited too long.
    """
    waiting: list[tuple[float, Any, int, Any]] = []

    def check() -> None:
        if waiting and time.monotonic() - waiting[0][0] > _LONGEST_WAIT:
            raise Withheld("A long measurement was given up, so that a signal's handler could run.")

    def deferring(handler: Any) -> Callable[[int, Any], None]:
        return lambda number, frame: waiting.append((time.monotonic(), handler, number, frame))

    try:
        with _TURN, ExitStack() as stack:
            for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
                if callable(handler := signal.getsignal(number)) and handler is not signal.default_int_handler:
                    stack.callback(signal.signal, number, signal.signal(number, deferring(handler)))
            yield check
    finally:
        for _, handler, *arguments in waiting:
            try:
                handler(*arguments)
            except Exception as error:
                raise HandlerError from error


class HandlerError(BaseException):
    """Carries an error of the user's signal handler past the guards that would take it for the library's own."""


def after_the_probe(function: Callable[..., Any], in_the_probe: Callable[..., Any]) -> Callable[..., Any]:
    """Return a stand-in for `function`. Another thread that calls it waits until the module has been given back."""
    prober = threading.get_ident()

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == prober:
            return in_the_probe(*args, **kwargs)
        with _TURN:
            return function(*args, **kwargs)

    return stand_in


def ignore(*args: Any, **kwargs: Any) -> None:
    """Stand in for a method that logs, prints or saves."""


class Muted:
    """Stands in for a file or a logger, and drops what a probe writes to it. Other threads get the real one."""

    def __init__(self, original: Any) -> None:
        self.__original, self.__prober = original, threading.get_ident()

    def __getattr__(self, name: str) -> Any:
        if threading.get_ident() != self.__prober:
            return getattr(self.__original, name)
        return self._in_the_probe(self.__original, name)

    def _in_the_probe(self, original: Any, name: str) -> Any:
        if name.startswith(("get", "is")):  # a question, such as a logger's level
            return getattr(original, name)
        return self if name == "experiment" else ignore if callable(x := getattr(original, name, ignore)) else x


class Closed(Muted):
    """Stands in for an iterator, a queue or a connection, since nothing taken from one could be put back."""

    def _in_the_probe(self, original: Any, name: str) -> Any:
        kind = "an iterator" if isinstance(original, Iterator) else f"a {type(original).__name__}"
        raise RuntimeError(f"the step uses {kind} that the module holds or can reach, which a probe must not advance")

    def __iter__(self) -> Any:
        return self.__getattr__("__iter__")()

    def __next__(self) -> Any:
        return self.__getattr__("__next__")()
