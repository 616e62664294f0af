"""Trainable networks: a body that computes features, and a linear head that grows with the classes."""
