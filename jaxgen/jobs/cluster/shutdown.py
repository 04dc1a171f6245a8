"""Graceful shutdown: flushes finished rows and exits on SIGTERM, SIGINT or a host timeout."""

import contextlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from typing import NoReturn

from rich.console import Console

from jaxgen.errors import JaxgenError, escape_control_characters


class GracefulShutdown:
    """Runs on a background thread, since the main thread may be blocked on a device or in a collective."""

    def __init__(self) -> None:
        self.callbacks: list[Callable[[], object]] = []  # Run in reverse order before the exit.
        self.notify_hosts: Callable[[str], object] = lambda reason: None
        self._lock = threading.Lock()

    def exit_process(self, reason: str, code: int = 1) -> NoReturn:
        with self._lock:
            for callback in reversed(self.callbacks):
                try:
                    callback()
                except JaxgenError as error:
                    reason += f" {error}"
            Console(file=sys.__stderr__).show_cursor()
            print(
                f"\n{escape_control_characters(reason)} The same command resumes from the saved rows.",
                file=sys.__stderr__,
                flush=True,
            )
            self.notify_hosts(reason)
            os._exit(code)

    @contextlib.contextmanager
    def handle_signals(self) -> Iterator[None]:
        """Handles those of SIGTERM and SIGINT that have their default action, through a wakeup socket."""
        signals = [
            number for number in (signal.SIGTERM, signal.SIGINT) if signal.getsignal(number) == signal.SIG_DFL
        ]
        if not signals or threading.current_thread() is not threading.main_thread():
            yield
            return
        reader, writer = socket.socketpair()
        writer.setblocking(False)

        def wait_for_signal() -> None:
            with reader:
                while received := reader.recv(1):
                    if received[0] in signals:
                        self.exit_process(
                            f"Stopped by {signal.Signals(received[0]).name}.", 128 + received[0]
                        )

        threading.Thread(target=wait_for_signal, daemon=True).start()
        previous_fd = signal.set_wakeup_fd(writer.fileno())
        for number in signals:
            signal.signal(number, lambda *_: None)
        try:
            yield
        finally:
            for number in signals:
                signal.signal(number, signal.SIG_DFL)
            signal.set_wakeup_fd(previous_fd)
            writer.close()
