"""The console scripts `verirow` and `verirow-loadtest`."""

import signal
import sys

from . import _native


def _restore_signals() -> None:
    """Undoes Python's own handling, so that a command meets signals as its binary does."""
    # Python's handler only sets a flag, which nothing reads while the command runs. A SIGINT that the parent process
    # ignores stays ignored.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)


def verirow() -> int:
    _restore_signals()
    return _native.run_verirow(sys.argv)


def loadtest() -> int:
    _restore_signals()
    return _native.run_loadtest(sys.argv)
