"""Closed-form linear models on frozen features, computed from running sums."""
