"""Numerical linear algebra and integration on arrays. No module here imports an MDP."""
