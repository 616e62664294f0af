"""A small variational autoencoder (Kingma and Welling, 2014), whose loss is high for out-of-distribution inputs."""

import math

import torch
from torch import Tensor, nn

from lifelong.networks.architectures import Shape

_LATENT_SIZE = 32
_DECODER_STD = 0.1


class Autoencoder(nn.Module):
    """Convolutional for images whose sides are multiples of 4, and fully connected otherwise."""

    def __init__(self, input_shape: Shape) -> None:
        super().__init__()
        if len(input_shape) == 3 and input_shape[1] % 4 == input_shape[2] % 4 == 0:
            channels, hidden_shape = input_shape[0], (64, input_shape[1] // 4, input_shape[2] // 4)
            encoder = [nn.Conv2d(channels, 32, 3, 2, 1), nn.ReLU(), nn.Conv2d(32, 64, 3, 2, 1), nn.ReLU(), nn.Flatten()]
            decoder = [nn.Unflatten(1, hidden_shape), nn.ConvTranspose2d(64, 32, 4, 2, 1), nn.ReLU()]
            decoder.append(nn.ConvTranspose2d(32, channels, 4, 2, 1))
            hidden_size = math.prod(hidden_shape)
        else:
            hidden_size = 256
            encoder = [nn.Flatten(), nn.Linear(math.prod(input_shape), hidden_size), nn.ReLU()]
            decoder = [nn.Linear(hidden_size, math.prod(input_shape))]
        self.encode = nn.Sequential(*encoder, nn.Linear(hidden_size, 2 * _LATENT_SIZE))
        self.decode = nn.Sequential(nn.Linear(_LATENT_SIZE, hidden_size), nn.ReLU(), *decoder)

    def forward(self, x: Tensor) -> Tensor:
        """Return each row's negative evidence lower bound, up to a constant. Only training mode samples the latent."""
        mean, log_variance = self.encode(x).chunk(2, 1)
        log_variance = log_variance.clamp(-12, 4)
        latent = mean + torch.randn_like(mean) * (log_variance / 2).exp() if self.training else mean
        reconstruction_error = (self.decode(latent).flatten(1) - x.flatten(1)).square().sum(1) / _DECODER_STD**2
        return (reconstruction_error + (mean.square() + log_variance.exp() - log_variance - 1).sum(1)) / 2
