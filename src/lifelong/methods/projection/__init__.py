"""Methods that project updates onto the null space of earlier inputs."""
