"""Turns Ctrl-C, SIGTERM and SIGHUP into one KeyboardInterrupt, so that a command cleans up."""

import signal
import sys
import threading

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_RETRY_SECONDS = 0.25


def interrupt_on_signals() -> list[int]:
    """The list that it returns gains each signal that comes."""
    received: list[int] = []
    is_unwinding = False
    report = sys.unraisablehook

    def stop(number: int, _: object) -> None:
        nonlocal is_unwinding
        received.append(number)
        # A second Ctrl-C must not cut the cleaning up short.
        if not is_unwinding:
            is_unwinding = True
            raise KeyboardInterrupt

    def stop_again(unraisable: "sys.UnraisableHookArgs") -> None:
        """Python drops what is raised in a `__del__`, a weak callback or a hook of `fork`."""
        nonlocal is_unwinding
        if not received or unraisable.exc_type is not KeyboardInterrupt:
            report(unraisable)
            return
        # Later, since it would be dropped in here too.
        target = threading.main_thread().ident, received[0]
        threading.Timer(_RETRY_SECONDS, signal.pthread_kill, target).start()
        is_unwinding = False

    sys.unraisablehook = stop_again
    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, stop)
    return received
