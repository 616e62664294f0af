"""Deciding what a model should learn next: new labels, rows to label, label errors, and the evidence for an answer."""
