"""Sampled learning: an update rule run in many independent runs, and plain trajectories."""

from acbook.sampled.mean_updates import sample_updates
from acbook.sampled.rollouts import rollouts
from acbook.sampled.simulate import Simulation, simulate

__all__ = ["Simulation", "rollouts", "sample_updates", "simulate"]
