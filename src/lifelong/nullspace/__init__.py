"""Projection of weight updates onto the null space of the inputs that each layer saw in earlier tasks."""
