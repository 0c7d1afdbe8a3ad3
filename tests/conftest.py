import signal

from mock_cupy import cupy

__all__ = ["cupy"]

# A shell ignores SIGINT in background jobs, where the tests of keyboard interrupts would never end.
signal.signal(signal.SIGINT, signal.default_int_handler)
