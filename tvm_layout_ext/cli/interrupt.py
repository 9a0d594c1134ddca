"""Ends the command at Ctrl-C, also while it is inside TVM or LLVM, which Python cannot stop."""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Iterator

from .. import files

INTERRUPTED = 130
_GRACE = 0.3  # seconds for KeyboardInterrupt to do it in the usual way


@contextlib.contextmanager
def prompt_interrupts() -> Iterator[None]:
    is_usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not is_usual or threading.current_thread() is not threading.main_thread():
        yield
        return
    (reader, writer), finished = socket.socketpair(), threading.Event()

    def watch() -> None:
        with reader:
            while number := reader.recv(1):
                if number[0] == signal.SIGINT and not finished.wait(_GRACE):
                    files.remove_drafts()
                    os._exit(INTERRUPTED)

    writer.setblocking(False)
    before = signal.set_wakeup_fd(writer.fileno())
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        finished.set()
        signal.set_wakeup_fd(before)
        writer.close()
