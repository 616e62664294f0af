"""Selection of the experts that answer an input, from input statistics or from uncertainty."""
