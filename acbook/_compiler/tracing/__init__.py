"""Symbolic scalars and vectors, whose NumPy operations are appended to the program being built."""
