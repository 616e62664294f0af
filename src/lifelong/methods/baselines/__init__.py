"""Reference points: lower and upper bounds, and the baselines of the DriftNet paper."""
