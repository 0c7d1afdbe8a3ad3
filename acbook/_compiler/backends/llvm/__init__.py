"""The CPU backend, which emits LLVM IR as text and compiles it with llvmlite.

Explicitly vectorised IR compiles many times faster than ``numba.njit`` compiles the equivalent Python.
"""
