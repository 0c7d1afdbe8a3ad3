"""``backend="auto"`` runs wherever NumPy would, and a backend that is named says why it cannot."""

import os
import subprocess
import sys

import pytest

import acbook as ac
from acbook._compiler.backends.llvm.executor import LLVMExecutor

CALL = "ac.simulate(*ac.examples.stay_or_go(), 0, alpha=0.1, beta=0.1, steps=2000, backend={!r}).backend"


def get_backend_in_subprocess(setup="", backend="auto", **environment):
    script = f"import sys\n{setup}\nimport acbook as ac\nprint({CALL.format(backend)})"
    process = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | environment, capture_output=True, text=True
    )
    return (process.stdout + process.stderr).strip().splitlines()[-1]


def test_auto_compiles_a_short_job_only_after_long_resumption():
    out = ac.simulate(*ac.examples.stay_or_go(), 0, alpha=0.1, beta=0.1, steps=5)
    assert (out.backend, out.resume(5000).resume(5).backend) == ("numpy", "numba")


def test_llvm_backend_needs_neither_numba_nor_a_cache_directory(tmp_path):
    (unwritable_path := tmp_path / "a file").write_text("")
    cache_paths = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(unwritable_path))
    hide_numba = "sys.modules.update(numba=None, platformdirs=None)"
    assert get_backend_in_subprocess(hide_numba, NUMBA_DISABLE_JIT="1", **cache_paths) == "numba"


def test_missing_or_broken_llvmlite_is_skipped_or_reported(tmp_path):
    assert "pip install" in get_backend_in_subprocess("sys.modules['llvmlite'] = None", "numba")
    (tmp_path / "llvmlite.py").write_text("raise OSError('no shared library')")
    shadow_llvmlite = f"sys.path.insert(0, {str(tmp_path)!r})"
    assert get_backend_in_subprocess(shadow_llvmlite) == "numpy"
    assert "does not work here: no shared library" in get_backend_in_subprocess(shadow_llvmlite, "numba")


def test_interrupt_during_llvmlite_import_leaves_backend_usable():
    script = f"""
import _thread, time, acbook as ac
class Interrupt:
    def find_spec(self, name, *_):
        if name == "llvmlite.binding.targets":
            _thread.interrupt_main()
            time.sleep(0.2)
sys.meta_path.insert(0, Interrupt())
try:
    {CALL.format("auto")}
    sys.exit("not interrupted")
except KeyboardInterrupt:
    pass"""
    assert get_backend_in_subprocess(script) == "numba"


def test_thread_count_follows_numba_settings(monkeypatch):
    monkeypatch.setenv("NUMBA_NUM_THREADS", "3")
    monkeypatch.delitem(sys.modules, "numba", raising=False)
    assert LLVMExecutor.get_thread_count() == 3
    pytest.importorskip("numba", exc_type=ImportError)
    script = (
        "import numba\n"
        "from acbook._compiler.backends.llvm.executor import LLVMExecutor\n"
        "print(LLVMExecutor.get_thread_count())\n"
        "numba.set_num_threads(1); print(LLVMExecutor.get_thread_count())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["3", "1"]
