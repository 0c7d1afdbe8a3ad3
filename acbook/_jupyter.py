"""Inspect the Jupyter kernel, if any, without importing IPython."""

import sys
from typing import Any


def is_live_kernel() -> bool:
    """Return whether an interactive front end, and not the build, nbval or a script, sent the request.

    Only a front end sets ``allow_stdin`` or sends widget messages.
    """
    request = _get_kernel_request()
    return bool(request.get("content", {}).get("allow_stdin")) or request.get("msg_type") == "comm_msg"


def get_running_cell() -> tuple[str | None, str | None]:
    """Return the cell id and the execution id. Each is ``None`` if the front end omits it."""
    request = _get_kernel_request()
    return request.get("metadata", {}).get("cellId"), request.get("msg_id")


def _get_kernel_request() -> dict[str, Any]:
    """Return the message that the kernel is handling, or ``{}`` outside a kernel."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    kernel = getattr(shell, "kernel", None)
    return kernel.get_parent() if kernel else {}
