"""DriftNet (Du et al., Drift to Remember): explore with noise, encode minima into groups, and retrieve one."""
