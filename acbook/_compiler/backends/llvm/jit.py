"""Compile LLVM IR to machine code for this processor."""

import ctypes
import sys
import threading
from functools import cache

from llvmlite import binding as llvm

from acbook._compiler.ir.ops import Op

#: Every external symbol that a kernel can reference. MCJIT would link a missing one to address 0.
RUNTIME_SYMBOLS = {"memcpy", "memmove", "memset"} | {op.info.libm_symbol for op in Op if op.info.libm_symbol}
#: Windows code calls this to probe a stack frame of more than 4 KiB.
WINDOWS_SYMBOLS = {"__chkstk"}

_LLVM_LOCK = threading.Lock()


@cache
def bind_runtime_symbols() -> None:
    """Register the address of each runtime symbol, or raise ``OSError`` if one is missing."""
    is_windows = sys.platform == "win32"
    libraries = [ctypes.CDLL(name) for name in (("ucrtbase", "ntdll") if is_windows else (None,))]
    for name in RUNTIME_SYMBOLS | WINDOWS_SYMBOLS if is_windows else RUNTIME_SYMBOLS:
        functions = [library[name] for library in libraries if hasattr(library, name)]
        if not functions:
            raise OSError(f"the C runtime does not export {name}, which compiled kernels call")
        if not llvm.address_of_symbol(name):  # keep an address that Numba has registered
            llvm.add_symbol(name, ctypes.cast(functions[0], ctypes.c_void_p).value)


def create_target_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten(), opt=2, jit=True
    )


def compile_module(source: str) -> llvm.ExecutionEngine:
    """Return the engine that owns the machine code of the module ``source``."""
    with _LLVM_LOCK:
        bind_runtime_symbols()
        machine, module = create_target_machine(), llvm.parse_assembly(source)
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(
            module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
        )
        engine = llvm.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        return engine
