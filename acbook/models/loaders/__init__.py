"""Loaders, which convert each input format to an ``OutcomeList`` for :class:`acbook.MDP` to validate."""
