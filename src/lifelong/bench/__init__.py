"""Benchmarks: datasets split into tasks, training recipes for each budget, and resumable runs of a `Learner`."""
