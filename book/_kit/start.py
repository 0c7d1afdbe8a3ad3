"""Open the book in JupyterLab. The first run installs its dependencies into .venv, beside this file.

Any arguments are passed to JupyterLab, as in ``python start.py --port 9000``.
"""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

KIT = Path(__file__).resolve().parent
VENV = KIT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
MARKER = VENV / "installed-in"  # holds KIT, because a venv breaks when its directory moves


def run_step(*command, hint):
    if subprocess.call(command, cwd=KIT):
        sys.exit(f"\nThat step failed; the reason is above. {hint}")


def install_dependencies():
    print(f"Installing into {VENV}. This needs the internet, and happens once.", flush=True)
    hint = "On Debian and Ubuntu, first run: sudo apt install python3-venv"
    run_step(sys.executable, "-m", "venv", "--clear", VENV, hint=hint)
    hint = "Check the connection, and that Python is 3.15. Then start again."
    run_step(
        PYTHON, "-m", "pip", "install", "-c", "requirements.txt", "-e", ".[lab]", hint=hint
    )
    MARKER.write_text(str(KIT), "utf8")


def main():
    if sys.version_info < (3, 15):
        sys.exit(f"The book needs Python 3.15 or newer, and this is {sys.version.split()[0]}.")
    if not (KIT / "notebooks").is_dir():
        sys.exit(f"{KIT / 'notebooks'} is missing. Extract the whole zip file first.")
    if not (PYTHON.exists() and MARKER.exists() and MARKER.read_text("utf8") == str(KIT)):
        install_dependencies()
    options = ["--LabApp.default_url=/lab/tree/index.ipynb", *sys.argv[1:]]
    if os.name != "nt" and os.geteuid() == 0:  # as in a container
        options.append("--allow-root")
    # Prefer this environment's kernel to any other that is called python3.
    environment = {**os.environ, "JUPYTER_PREFER_ENV_PATH": "1"}
    command = [PYTHON, "-m", "jupyterlab", KIT / "notebooks", *options]
    server = subprocess.Popen(command, env=environment)
    while server.returncode is None:
        with suppress(KeyboardInterrupt):  # JupyterLab also gets Ctrl-C, and asks to confirm
            server.wait()
    sys.exit(server.returncode)


if __name__ == "__main__":
    main()
