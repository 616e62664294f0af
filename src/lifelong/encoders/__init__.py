"""Encoders that convert parsed rows to tensors, and the pretrained backbones that they use."""
