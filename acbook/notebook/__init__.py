"""Helpers for the chapters: checks, figures and experiments."""

import os

from acbook._palette import COLOURS
from acbook.notebook.checks import check, check_example
from acbook.notebook.controls import Choice, Slider
from acbook.notebook.drawing import draw
from acbook.notebook.experiment import explore
from acbook.notebook.figures import limits, panels, show
from acbook.notebook.listings import listing

#: The seed of every sampled result in the book: 0, or the environment variable ``ACBOOK_SEED``.
SEED = int(os.environ.get("ACBOOK_SEED", "0"))

__all__ = [
    "COLOURS",
    "SEED",
    "Choice",
    "Slider",
    "check",
    "check_example",
    "draw",
    "explore",
    "limits",
    "listing",
    "panels",
    "show",
]
