"""Statistics of per-example gradients."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

from lifelong.encoders.lora import LoRABackbone
from lifelong.networks.inference import scale_pixels
from lifelong.networks.network import Network
from lifelong.training.batch import Batch

_MAX_GRADIENT_ENTRIES = 1 << 25  # rows times parameters, in memory at once


def average_example_gradients(
    network: Network,
    parameters: list[nn.Parameter],
    batch: Batch,
    loss_function: Callable[[Tensor, Tensor], Tensor],
    transform: Callable[[Tensor], Tensor],
) -> list[Tensor]:
    """Return, for each parameter and on the CPU, the mean over rows of `transform(∇ loss_function(outputs, y))`."""
    names = {parameter: name for name, parameter in network.named_parameters()}
    weights = {names[parameter]: parameter.detach() for parameter in parameters}
    is_vectorized = not isinstance(network.body, LoRABackbone)  # vmap does not support rows of different lengths

    def compute_row_loss(weights: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return loss_function(functional_call(network, weights, x[None])[:, 0], y[None])

    def compute_gradients(x: Tensor, y: Tensor) -> list[Tensor]:
        if is_vectorized:
            return list(vmap(grad(compute_row_loss), in_dims=(None, 0, 0))(weights, x, y).values())
        with torch.enable_grad():
            return [gradient[None] for gradient in torch.autograd.grad(loss_function(network(x)[:, 0], y), parameters)]

    batch_size = max(1, _MAX_GRADIENT_ENTRIES // sum(map(torch.numel, parameters))) if is_vectorized else 1
    totals = [torch.zeros_like(weight) for weight in weights.values()]
    network.eval()
    batch = batch.upload(parameters[0].device)
    # Under vmap, batch normalization does not accept mixed dtypes.
    original_dtype, network.compute_dtype = network.compute_dtype, torch.float32
    try:
        with torch.no_grad():
            for x, y in zip(batch.x.split(batch_size), batch.y.split(batch_size), strict=True):
                for total, gradients in zip(totals, compute_gradients(scale_pixels(x), y), strict=True):
                    total += transform(gradients).sum(0)
    finally:
        network.compute_dtype = original_dtype
    return [(total / len(batch.y)).cpu() for total in totals]
