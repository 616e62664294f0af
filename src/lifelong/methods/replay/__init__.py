"""Methods that store a sample of the training rows."""
