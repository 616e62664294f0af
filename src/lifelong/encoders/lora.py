"""LoRA adapters (Hu et al., 2022) on a pretrained backbone, whose weights are shared and stay frozen."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from lifelong.encoders.embedder import Embedder
from lifelong.encoders.loading import PretrainedModel
from lifelong.errors import ConfigError
from lifelong.runtime.device import upload
from lifelong.settings import Component, setting


@dataclass(kw_only=True, eq=False)
class LoRAConfig(Component):
    """The settings that apply with `tune="lora"`."""

    rank: int = setting(16, "LoRA: rank of each update", minimum=1, maximum=1024, fixed=True, requires="supports_lora")
    lora_alpha: float = setting(
        32.0, "LoRA: updates are scaled by lora_alpha / rank", fixed=True, requires="supports_lora"
    )
    lora_dropout: float = setting(
        0.0, "LoRA: dropout probability of an adapter's inputs", maximum=0.95, fixed=True, requires="supports_lora"
    )
    lora_layers: str = setting(
        "attention", "LoRA: linear layers to adapt", choices=("attention", "all"), fixed=True, requires="supports_lora"
    )
    tokens_at_once: int | None = setting(
        None, "LoRA: tokens per micro-batch; a step accumulates their gradients", minimum=1, requires="supports_lora"
    )
    checkpointing: bool = setting(False, "LoRA: recompute activations to save memory", requires="supports_lora")


class LoRABackbone(nn.Module):
    """A network body made of a frozen backbone and adapters. Its state dict contains only the adapters."""

    def __init__(self, embedder: Embedder, config: LoRAConfig) -> None:
        import peft

        super().__init__()
        self.embedder, self.config = embedder, config
        base_model = embedder.model
        self.peft_config = peft.LoraConfig(
            r=config.rank,
            lora_alpha=config.lora_alpha,
            lora_dropout=config.lora_dropout,
            target_modules=_find_target_modules(base_model, config.lora_layers),
            base_model_name_or_path=embedder.backbone.name,
            revision=embedder.backbone.revision,
        )
        # With the tensors already in its memo, deepcopy copies the modules but shares their weights.
        memo = {id(tensor): tensor for tensor in (*base_model.parameters(), *base_model.buffers())}
        with warnings.catch_warnings(action="ignore"):  # peft warns about GPT-2's transposed weights, but handles them
            self.model: PretrainedModel = peft.inject_adapter_in_model(
                self.peft_config, copy.deepcopy(base_model, memo)
            )
        if embedder.device.type == "cpu" and embedder.dtype == torch.bfloat16:
            self.model.set_attn_implementation("eager")  # the fused kernel's backward pass is several times slower
        for module in self.model.modules():
            if hasattr(module, "lora_A"):
                module.cast_input_dtype_enabled = False  # autocast downcasts the adapter weights instead
                module.lora_A.float()
                module.lora_B.float()
        self.register_state_dict_post_hook(_remove_backbone_weights)
        self.register_load_state_dict_post_hook(_ignore_missing_backbone_weights)

    def train(self, mode: bool = True) -> Self:
        """Set training mode only for adapter dropout and checkpointed layers. The backbone's dropout is slow."""
        from transformers.modeling_layers import GradientCheckpointingLayer

        super().train(False)
        if not mode:
            return self
        if self.config.checkpointing:  # the method's name differs between transformers 5 releases
            (getattr(self.model, "activation_checkpointing_enable", None) or self.model.gradient_checkpointing_enable)()
        for name, module in self.model.named_modules():
            is_checkpointed = self.config.checkpointing and isinstance(module, GradientCheckpointingLayer)
            module.training = is_checkpointed or "lora_dropout" in name
        return self

    def autocast(self) -> torch.autocast:
        """Return an autocast context that is enabled if the backbone's weights are bfloat16."""
        return torch.autocast(self.embedder.device.type, torch.bfloat16, enabled=self.embedder.dtype == torch.bfloat16)

    def split_batches(self, x: Tensor) -> list[Tensor]:
        """Return the row indices of each micro-batch of about `config.tokens_at_once` tokens."""
        return self.embedder.split_batches(x, self.config.tokens_at_once)

    def map_batches(
        self, function: Callable[[PretrainedModel, Tensor], Tensor], model: PretrainedModel, x: Tensor
    ) -> Tensor:
        """Call `function(model, batch)` on each micro-batch of `x`, and return the results in the order of `x`."""
        batches, x = self.split_batches(x), upload(x, self.embedder.device)
        with self.autocast():
            return torch.cat([function(model, x[row_indices]) for row_indices in batches])[torch.cat(batches).argsort()]

    def forward(self, x: Tensor) -> Tensor:
        return self.map_batches(self.embedder.compute_outputs, self.model, x)


def _find_target_modules(model: nn.Module, lora_layers: str) -> list[str]:
    """Return the names of the linear layers to adapt. A layer is in a transformer block if its name has an index."""
    from transformers.pytorch_utils import Conv1D

    names = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
        and any(part.isdecimal() for part in name.split("."))
        and (lora_layers == "all" or "attn" in name or "attention" in name.lower())
    ]
    if not names:
        raise ConfigError(
            f'`tune="lora"` requires a transformer backbone, got {type(model).__name__}. Use `tune="head"`.'
        )
    return names


def _remove_backbone_weights(module: nn.Module, state: dict[str, Tensor], prefix: str, metadata: object) -> None:
    for name in [name for name in state if name.startswith(prefix) and "lora_" not in name]:
        del state[name]


def _ignore_missing_backbone_weights(module: nn.Module, incompatible_keys: Any) -> None:
    incompatible_keys.missing_keys[:] = [name for name in incompatible_keys.missing_keys if "lora_" in name]
