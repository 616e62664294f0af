"""Where work runs: the device, data-parallel processes and Ray."""
