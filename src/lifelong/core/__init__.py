"""One version of a model, and the operations on it.

A failed operation can leave a `Model` partly modified. The `Learner` rolls it back, keeps its versions, and saves.
"""
