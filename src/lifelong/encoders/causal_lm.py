"""A causal language model as a backbone that embeds prompts, scores answers and generates text."""

import hashlib
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize, pad

from lifelong import progress
from lifelong.encoders.format1 import Format1TextPipeline
from lifelong.encoders.hub import PretrainedBackbone, PretrainedState
from lifelong.encoders.loading import PretrainedModel, create_weights_error, get_missing_weight_names, load_transformer
from lifelong.encoders.text import PADDING_ID, TextEmbedder, pad_sequences
from lifelong.encoders.text_pipelines import TextPipeline, TransformersPipeline
from lifelong.errors import ConfigError
from lifelong.runtime.device import upload

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_PROMPT_PLACEHOLDER, _ANSWER_PLACEHOLDER = "PROMPTGOESHERE", "ANSWERGOESHERE"


class PromptTemplate(NamedTuple):
    """The token IDs before and after a prompt, and the ID that ends an answer."""

    prefix: list[int]
    suffix: list[int]
    stop_id: int

    @property
    def token_count(self) -> int:
        """The number of tokens that the template adds to a prompt."""
        return len(self.prefix) + len(self.suffix)


def _strip_padding(token_ids: Tensor) -> list[list[int]]:
    return [[token_id for token_id in row if token_id != PADDING_ID] for row in token_ids.long().tolist()]


class _CausalPipeline(TransformersPipeline):
    def load_model(self) -> PretrainedModel:
        return load_transformer(self.backbone, self.device, self.dtype, "causal")


class CausalLMBackbone(TextEmbedder):
    """Preprocessed rows have shape (rows, 2, max_length): a prompt's token IDs, and its answer's if it has one."""

    default_backbone = "HuggingFaceTB/SmolLM2-135M-Instruct"

    @classmethod
    def pin_backbone(cls, name: str) -> PretrainedState:
        return PretrainedBackbone.resolve(name).state_dict()

    @cached_property
    def pipeline(self) -> TextPipeline:
        """Supplies only the tokenizer and the position count."""
        pipeline_type = Format1TextPipeline if self.backbone.feature_version == 1 else _CausalPipeline
        return pipeline_type(self.backbone, self.device, self.dtype)

    def require_tensor_inputs(self) -> None:
        """The tokenizer's truncation side does not matter for prompts, which are always truncated at the end."""

    @cached_property
    def model(self) -> PretrainedModel:
        model = load_transformer(self.backbone, self.device, self.dtype, "causal")
        if not getattr(model.config, "is_decoder", True) or model.config.is_encoder_decoder:
            raise ConfigError(
                f'`backbone` must be a causal language model for generation, got "{self.backbone.name}". '
                f'Try `backbone="{self.default_backbone}"`.'
            )
        if get_missing_weight_names(model):
            raise create_weights_error(self.backbone, model)
        return model

    @cached_property
    def template(self) -> PromptTemplate:
        """The tokenizer's chat template or, if it has none, a blank line between the prompt and the answer."""
        from transformers import AutoTokenizer

        _ = self.model  # rejects a backbone that is not a causal language model
        tokenizer = AutoTokenizer.from_pretrained(self.backbone.directory, trust_remote_code=False)
        prompt_text, stop_text = f"{tokenizer.bos_token or ''}{_PROMPT_PLACEHOLDER}\n\n", tokenizer.eos_token or ""
        if tokenizer.chat_template:
            user_message = {"role": "user", "content": _PROMPT_PLACEHOLDER}
            assistant_message = {"role": "assistant", "content": _ANSWER_PLACEHOLDER}
            prompt_text = tokenizer.apply_chat_template([user_message], tokenize=False, add_generation_prompt=True)
            full_text = tokenizer.apply_chat_template([user_message, assistant_message], tokenize=False)
            stop_text = full_text.partition(_ANSWER_PLACEHOLDER)[2].strip() or stop_text
        segments = [*prompt_text.split(_PROMPT_PLACEHOLDER), stop_text]
        prefix, suffix, stop_ids = tokenizer(segments, add_special_tokens=False)["input_ids"]
        if not stop_ids:
            raise ConfigError(f'`backbone` must have an end-of-sequence token, but "{self.backbone.name}" has none.')
        return PromptTemplate(prefix, suffix, stop_ids[0])

    @cached_property
    def max_length(self) -> int:
        """The number of tokens at which a prompt is truncated. The same limit applies separately to an answer."""
        return min(self.max_tokens or 256, (self.pipeline.position_count - self.template.token_count - 1) // 2)

    def preprocess(self, inputs: list[str], answers: list[str] | None = None) -> Tensor:
        stop_id = self.template.stop_id
        prompt_ids = [ids or [stop_id] for ids in self.tokenize(inputs, "prompt", add_special_tokens=False)]
        answer_ids: list[list[int]] = [[] for _ in inputs]
        if answers:  # truncation also drops the stop token, so the model does not learn to stop mid-answer
            answer_ids = [[*ids, stop_id] for ids in self.tokenize(answers, "answer", add_special_tokens=False)]
        return torch.stack([pad_sequences(prompt_ids, self.max_length), pad_sequences(answer_ids, self.max_length)], 1)

    def count_tokens(self, x: Tensor) -> Tensor:
        return super().count_tokens(x) + self.template.token_count

    @staticmethod
    def count_answer_tokens(x: Tensor) -> Tensor:
        """Return the length (rows,) of each answer."""
        return (x[:, 1] != PADDING_ID).sum(1)

    @staticmethod
    def remove_answers(x: Tensor) -> Tensor:
        """Return a copy of `x` with the answers replaced by padding."""
        return torch.stack([x[:, 0], torch.full_like(x[:, 1], PADDING_ID)], 1)

    def hash_prompts(self, x: Tensor) -> Tensor:
        """Return an int64 hash (rows,) of each prompt, which ignores case, spacing and final punctuation."""
        texts = self.tokenizer.decode_batch(_strip_padding(x[:, 0]), skip_special_tokens=False)
        keys = (" ".join(text.casefold().split()).rstrip(" .?!").encode() for text in texts)
        digests = (hashlib.blake2b(key, digest_size=8).digest() for key in keys)
        return torch.tensor([int.from_bytes(digest, signed=True) for digest in digests], dtype=torch.int64)

    def pool_states(self, model: PretrainedModel, x: Tensor) -> Tensor:
        """Sum the prompt's normalized states at the middle layer, which best distinguishes kinds of prompt."""
        # The first position has very large activations, so a token is prepended and then excluded from the sum.
        token_ids = pad(x[:, 0], (1, 0), value=self.template.suffix[-1]).long()
        mask = (token_ids != PADDING_ID)[:, : int((token_ids != PADDING_ID).sum(1).max())]
        token_ids, mask = upload(token_ids[:, : mask.shape[1]].clamp(min=0), self.device), upload(mask, self.device)
        output = model.base_model(token_ids, attention_mask=mask, output_hidden_states=True, use_cache=False)
        states = output.hidden_states[len(output.hidden_states) // 2]
        return (normalize(states.float(), dim=2) * mask[..., None])[:, 1:].sum(1)

    def embed_preprocessed(self, x: Tensor, advance: progress.Advance = lambda row_count: None) -> Tensor:
        return super().embed_preprocessed(self.remove_answers(x), advance)

    def _build_model_inputs(self, x: Tensor) -> dict[str, Tensor]:
        """Join each templated prompt with its answer, left-padded so that all sequences end at the same position."""
        pairs = zip(_strip_padding(x[:, 0]), _strip_padding(x[:, 1]), strict=True)
        reversed_ids = [
            (self.template.prefix + prompt + self.template.suffix + answer)[::-1] for prompt, answer in pairs
        ]
        token_ids = pad_sequences(reversed_ids, max(map(len, reversed_ids))).flip(1)
        token_ids = upload(token_ids.long(), self.device)
        return {"input_ids": token_ids.clamp(min=0), "attention_mask": (token_ids != PADDING_ID).long()}

    def _compute_logits(self, model: PretrainedModel, x: Tensor, logits_to_keep: int) -> tuple[Tensor, Tensor]:
        """Return the last positions' logits (rows, logits_to_keep, vocabulary) and the input IDs (rows, tokens)."""
        inputs = self._build_model_inputs(x)
        position_ids = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
        output = model(**inputs, position_ids=position_ids, logits_to_keep=logits_to_keep, use_cache=False)
        return output.logits, inputs["input_ids"]

    def compute_outputs(self, model: PretrainedModel, x: Tensor) -> Tensor:
        """Return the mean cross-entropy (rows, 1) of each answer's tokens, excluding the prompt's."""
        token_counts = self.count_answer_tokens(x)
        max_count = int(token_counts.max())
        logits, token_ids = self._compute_logits(model, x, max_count + 1)
        is_answer = torch.arange(max_count, 0, -1) <= token_counts[:, None]
        row_indices, positions = upload(is_answer.nonzero(), self.device).T
        targets = token_ids[:, -max_count:][row_indices, positions]
        losses = cross_entropy(logits[row_indices, positions].float(), targets, reduction="none")
        return (losses.new_zeros(len(x)).index_add(0, row_indices, losses) / upload(token_counts, self.device))[:, None]

    def compute_first_token_probabilities(self, model: PretrainedModel, x: Tensor) -> Tensor:
        """Return the distribution (rows, vocabulary) of the first token of each answer."""
        logits, _ = self._compute_logits(model, self.remove_answers(x), 1)
        return logits[:, -1].float().softmax(1)

    def generate(self, model: PretrainedModel, x: Tensor, on_text: Callable[[str], None] | None = None) -> list[str]:
        """Generate an answer to each prompt by greedy decoding. For a single row, `on_text` streams the text."""
        from transformers import GenerationConfig

        inputs, stop_id = self._build_model_inputs(self.remove_answers(x)), self.template.stop_id
        config = GenerationConfig(
            max_new_tokens=self.max_length,
            do_sample=False,
            repetition_penalty=1.0,
            eos_token_id=stop_id,
            pad_token_id=stop_id,
        )
        streamer = _CallbackStreamer(self.tokenizer, on_text) if on_text else None
        sequences = model.generate(**inputs, generation_config=config, streamer=streamer, use_cache=True)
        answers = sequences[:, inputs["input_ids"].shape[1] :].tolist()
        return [self.tokenizer.decode([token for token in answer if token != stop_id]).strip() for answer in answers]


class _CallbackStreamer:
    """A transformers streamer. `put` receives the prompt (2-D) and then each new token (1-D)."""

    def __init__(self, tokenizer: "Tokenizer", on_text: Callable[[str], None]) -> None:
        from tokenizers.decoders import DecodeStream

        self.tokenizer, self.on_text, self.stream = tokenizer, on_text, DecodeStream(skip_special_tokens=True)

    def put(self, token_ids: Tensor) -> None:
        if token_ids.ndim == 1 and (text := self.stream.step(self.tokenizer, int(token_ids))):
            self.on_text(text)

    def end(self) -> None:
        pass
