"""Perturbed inputs: making them, training on them, and measuring what they do to a model."""
