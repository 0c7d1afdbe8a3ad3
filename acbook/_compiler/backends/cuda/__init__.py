"""The GPU backend: one CUDA kernel with the time loop on the device, compiled and launched by CuPy."""
