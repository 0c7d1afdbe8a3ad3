"""Batched training as libraries implement it: parallel environments, advantage estimators and networks.

Every array has a leading axis of independent runs, and may be a NumPy or a CuPy array.
"""
