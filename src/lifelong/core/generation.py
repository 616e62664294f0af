"""Text generation. Each prompt is answered by the adapter of its skill, or if it is unknown by the plain backbone."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from itertools import repeat
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from lifelong import progress
from lifelong.core.inference import ScoredChunk
from lifelong.core.model import Model
from lifelong.core.results import Predictions
from lifelong.encoders.causal_lm import CausalLMBackbone
from lifelong.encoders.lora import LoRABackbone
from lifelong.methods.protocols import SupportsExpertGroups, SupportsGeneration
from lifelong.networks.head import Snapshot
from lifelong.routing.prompts import match_prompts


def _get_backbones(model: Model) -> tuple[LoRABackbone, CausalLMBackbone]:
    lora_backbone = cast(SupportsGeneration, model.method).lora_backbone
    return lora_backbone, cast(CausalLMBackbone, lora_backbone.embedder)


def _match_learned_prompts(model: Model, chunk: ScoredChunk) -> Iterator[tuple[Tensor, Snapshot]]:
    """Yield the indices of learned prompts with the adapter that learned them, if the router chose its group."""
    if not isinstance(model.method, SupportsExpertGroups):
        return
    prompt_hashes, predictions = _get_backbones(model)[1].hash_prompts(chunk.x), chunk.predictions
    for row_indices, group_index, expert in match_prompts(model.method.expert_groups, prompt_hashes):
        is_routed = torch.from_numpy((predictions.groups == group_index) & ~predictions.unknown)[row_indices]
        if is_routed.any():
            yield row_indices[is_routed], expert["weights"]


def _iterate_adapters(model: Model, chunk: ScoredChunk) -> Iterator[tuple[Tensor, nn.Module]]:
    """Yield row indices together with the language model that answers those rows."""
    method, registry, predictions = cast(SupportsGeneration, model.method), model.registry, chunk.predictions
    routes = zip(
        predictions.unknown, predictions.groups, predictions.labels, chunk.rows.tasks or repeat(None), strict=False
    )
    is_answered = torch.zeros(len(chunk.x), dtype=torch.bool)
    for row_indices, weights in _match_learned_prompts(model, chunk):
        is_answered[row_indices] = True
        with method.use_adapter(weights) as language_model:
            yield row_indices, language_model
    rows_by_route: dict[tuple[str, int] | None, list[int]] = {}
    for row_index, (is_unknown, group_index, skill, task_name) in enumerate(routes):
        if is_answered[row_index]:
            continue
        adapter_index = int(group_index) if group_index >= 0 else registry.get_task_id(task_name)
        rows_by_route.setdefault(None if is_unknown else (str(skill), adapter_index), []).append(row_index)
    for route, routed_rows in rows_by_route.items():
        adapter = route and method.select_adapters(registry.get_class_indices(route[0]))[route[1]]
        plain_model = nullcontext(method.lora_backbone.embedder.model)
        with method.use_adapter(adapter.weights) if adapter else plain_model as language_model:
            yield torch.tensor(routed_rows), language_model


@torch.no_grad()
def compute_answer_losses(model: Model, chunk: ScoredChunk) -> tuple[list[float], list[int]]:
    """Return the mean token loss and the token count of each reference answer."""
    (lora_backbone, backbone), losses = _get_backbones(model), torch.zeros(len(chunk.x))
    for row_indices, language_model in _iterate_adapters(model, chunk):
        outputs = lora_backbone.map_batches(backbone.compute_outputs, language_model, chunk.x[row_indices])
        losses[row_indices] = outputs[:, 0].cpu()
    return losses.tolist(), backbone.count_answer_tokens(chunk.x).tolist()


@torch.no_grad()
def generate_answers(model: Model, chunk: ScoredChunk, on_text: Callable[[str], None] | None = None) -> list[str]:
    """Generate an answer to each prompt. For a single row, `on_text` streams the text."""
    (lora_backbone, backbone), answers = _get_backbones(model), np.full(len(chunk.x), "", object)
    token_budget = 4 * backbone.resolve_token_budget(lora_backbone.config.tokens_at_once)
    with (progress.open_null_bar if on_text else progress.open_bar)("Generating", len(answers)) as advance:
        for row_indices, language_model in _iterate_adapters(model, chunk):
            row_indices = row_indices[~torch.from_numpy(chunk.rows.is_blank)[row_indices]]
            for batch in backbone.split_batches(backbone.remove_answers(chunk.x[row_indices]), token_budget):
                batch_rows = row_indices[batch]
                with lora_backbone.autocast():
                    answers[batch_rows.numpy()] = backbone.generate(language_model, chunk.x[batch_rows], on_text)
                advance(len(batch))
    return answers.tolist()


def add_answers(model: Model, chunk: ScoredChunk) -> Predictions:
    """Return the chunk's predictions, with generated answers if the model generates text."""
    if not model.require_encoder().schema.is_generation:
        return chunk.predictions
    return replace(chunk.predictions, answers=generate_answers(model, chunk))
