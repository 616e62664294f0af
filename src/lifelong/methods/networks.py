"""Construction of the network that a trained method needs for a model's inputs."""

from dataclasses import replace

import torch
from torch import nn

from lifelong.encoders.lora import LoRABackbone, LoRAConfig
from lifelong.methods.base import ModelSpec
from lifelong.networks.architectures import build_body
from lifelong.networks.network import Network

_MIN_BFLOAT16_WEIGHT_COUNT = 100_000  # for a smaller network, the conversions cost more than bfloat16 saves


def build_network(
    spec: ModelSpec, lora: LoRAConfig, *, width: int | None, batch_norm: bool, rotation_count: int, use_float32: bool
) -> Network:
    """Build a randomly initialized network with no classes, on the runtime's device."""
    layout, device = spec.layout, spec.runtime.device
    if spec.embedder:
        backbone = LoRABackbone(replace(spec.embedder, use_float32=use_float32), lora)
        # In generation the body returns each row's loss, and the head only tracks the number of classes.
        return Network(backbone, layout.shape, feature_count=1 if spec.is_generation else spec.embedding_size).to(
            device
        )
    input_scale = None
    if size := layout.embedding_size:  # gives unit-length embeddings entries of about 1, like a table's features
        input_scale = torch.ones(layout.shape).index_fill(0, torch.arange(size), size**0.5)
    body = build_body(spec.network, spec.module, layout.shape, width, batch_norm)
    network = Network(body, layout.shape, input_scale=input_scale, rotation_count=rotation_count)
    is_large = sum(weight.numel() for weight in network.parameters()) > _MIN_BFLOAT16_WEIGHT_COUNT
    if not use_float32 and is_large and any(isinstance(layer, nn.Conv2d) for layer in body.modules()):
        network.compute_dtype = spec.runtime.fast_dtype
    return network.to(device)
