"""Random Fourier features, against the kernel that they approximate."""

import torch

from lifelong.encoders.layout import FeatureLayout
from lifelong.linear.random_features import AMPLITUDE, build_random_features


def test_transform_of_embeddings_approximates_gaussian_kernel():
    torch.manual_seed(0)
    x = torch.nn.functional.normalize(torch.randn(30, 48) + 1)
    random_features = build_random_features(FeatureLayout((48,), embedding_size=48), 4096, 0)
    features = random_features.transform(x)[:, random_features.band_indices == 1] / AMPLITUDE
    kernel = torch.exp(-(torch.cdist(x, x) ** 2) / 2)
    torch.testing.assert_close(2 * features @ features.T / features.shape[1], kernel, atol=0.03, rtol=0)
