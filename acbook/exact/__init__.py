"""Exact evaluation and optimisation of finite MDPs."""
