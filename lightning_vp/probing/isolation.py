"""Runs the user's data code in a forked process, where whatever it changes is thrown away."""

import gc
import io
import marshal
import operator
import os
import pickle
import signal
import stat
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

import torch

from lightning_vp.probing.internals import subclasses

#: A lock that another thread held at the fork is never released. No batch takes this long.
_PATIENCE = 120.0


class NotIsolated(Exception):
    """The code could not be run in a process of its own."""


def _class_at(address: int, name: str) -> type:
    return next(cls for cls in subclasses(object) if id(cls) == address and cls.__qualname__ == name)


def _function(code: bytes, module: str, defaults: Any, values: list[Any]) -> types.FunctionType:
    cells = tuple(map(types.CellType, values))
    return types.FunctionType(marshal.loads(code), vars(sys.modules[module]), None, defaults, cells)


def _has_a_name(item: Any) -> bool:
    try:
        return operator.attrgetter(item.__qualname__)(sys.modules[item.__module__]) is item
    except (AttributeError, KeyError):
        return False


class _Pickler(pickle.Pickler):
    """Also takes the classes and functions that cannot be imported, since the parent has the same ones."""

    def reducer_override(self, item: Any) -> Any:
        if not isinstance(item, type | types.FunctionType) or item.__module__ == "builtins" or _has_a_name(item):
            return NotImplemented
        if isinstance(item, type):
            return _class_at, (id(item), item.__qualname__)
        values = [cell.cell_contents for cell in item.__closure__ or ()]
        return _function, (marshal.dumps(item.__code__), item.__module__, item.__defaults__, values)


def _detach(kept: int) -> None:
    """Stop sharing anything with the parent. A file gets an offset of its own, and a pipe or a socket is cut."""
    gc.disable()
    torch.set_num_threads(1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {kept}:
        try:
            is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
        except OSError:  # the listing's own descriptor
            continue
        if is_file and descriptor > 2:
            own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
            os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
        else:
            own = os.open(os.devnull, os.O_RDWR if descriptor <= 2 else os.O_PATH)
        os.dup2(own, descriptor)
        os.close(own)
    sys.stdout = sys.stderr = io.StringIO()
    wait = threading.Condition.wait

    def wait_for_another_thread(condition: threading.Condition, timeout: float | None = None) -> bool:
        if threading.active_count() == 1:
            os._exit(1)  # the thread that would have answered stayed in the parent
        return wait(condition, timeout)

    threading.Condition.wait = wait_for_another_thread  # type: ignore[method-assign,assignment]


def _serve(produce: Callable[[], Iterable[Any]], connection: Any) -> None:
    def send(*message: Any) -> None:
        _Pickler(data := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(message)
        connection.send_bytes(data.getbuffer())

    try:
        _detach(connection.fileno())
        for item in produce():
            send("item", item)
        send("end", None)
    except Exception as error:
        send("error", f"{type(error).__name__}: {error}")


def isolated(produce: Callable[[], Iterable[Any]]) -> Iterator[Any]:
    """Yield what `produce` does. Raises `NotIsolated` if it fails, or if the system has no safe way to fork."""
    if sys.platform != "linux":
        raise NotIsolated("that needs Linux")
    receiver, sender = Pipe(duplex=False)
    try:
        child = os.fork()
    except OSError as error:
        raise NotIsolated(f"no process could be started: {error}") from error
    if not child:
        try:
            os.setpgid(0, 0)
            _serve(produce, sender)
        finally:
            os._exit(0)
    sender.close()
    try:
        while receiver.poll(_PATIENCE):
            try:
                kind, item = pickle.loads(receiver.recv_bytes())
            except Exception as error:
                raise NotIsolated("it needs another thread, or gives batches that cannot be sent back") from error
            if kind == "end":
                return
            if kind == "error":
                raise NotIsolated(item)
            yield item
        raise NotIsolated(f"it gave no batch in {_PATIENCE:.0f} s")
    finally:
        for kill in (os.kill, os.killpg):  # the group holds any workers that it started
            with suppress(ProcessLookupError):
                kill(child, signal.SIGKILL)
        with suppress(ChildProcessError):
            os.waitpid(child, 0)
        receiver.close()
