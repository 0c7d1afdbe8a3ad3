"""Private. Traces an update rule on symbolic values, and compiles it for NumPy, the CPU or a GPU."""
