"""A progress line for long calls, shown only in a terminal or a live notebook."""

import sys
import time
from uuid import uuid4

from acbook._jupyter import is_live_kernel

DELAY_SECONDS = 2.0
REFRESH_SECONDS = 0.2


class Progress:
    def __init__(self, label: str = "simulate") -> None:
        self.label = label
        self.start_time = self.update_time = time.monotonic()
        self.display_id = uuid4().hex if is_live_kernel() else None
        self.is_visible = False

    def show(self, fraction: float) -> None:
        now = time.monotonic()
        elapsed = now - self.start_time
        if fraction and elapsed > DELAY_SECONDS and now - self.update_time >= REFRESH_SECONDS:
            remaining_seconds = elapsed * (1 - fraction) / fraction
            self._write_line(f"{self.label}: {fraction:4.0%}, {remaining_seconds:,.0f} s left")
            self.update_time, self.is_visible = now, True

    def clear(self) -> None:
        if self.is_visible:
            self._write_line("")

    def _write_line(self, text: str) -> None:
        if self.display_id:  # Jupyter renders stderr as an error, and cannot delete it
            bundle = {"text/plain": text} if text else {}
            display = sys.modules["IPython.display"].display
            display(bundle, raw=True, display_id=self.display_id, update=self.is_visible)
        elif sys.stderr is not None and sys.stderr.isatty():
            print(f"\r{text:44}\r", end="", file=sys.stderr, flush=True)
