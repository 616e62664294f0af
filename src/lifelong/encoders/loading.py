"""Loading a backbone with its own library: frozen, silently, and without running code from its directory."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, Literal

import torch
from torch import nn

from lifelong.encoders.hub import PretrainedBackbone
from lifelong.errors import LifelongError, ModelFormatError, format_names, require_extra
from lifelong.runtime.device import translate_oom_error

type PretrainedModel = Any
"""A transformers model, whose attributes depend on its architecture, or an `OnnxBert`."""

type ModelRole = Literal["embedding", "base", "causal"]
"""What a model is loaded for: its own embedding, the hidden states of its base class, or next-token prediction."""

_OPTIONAL_WEIGHT_PATTERN = re.compile(r"\.pooler\.|mask_token$")  # only pretraining uses them


@contextmanager
def hide_library_output() -> Iterator[None]:
    """Hide the warnings and progress bars of transformers and sentence-transformers."""
    import transformers

    transformers.logging.set_verbosity_error()  # missing weights are reported by `create_weights_error`
    logging.getLogger("sentence_transformers").setLevel(logging.ERROR)
    # disable_progress_bar would also hide all later downloads.
    previous_hook = transformers.logging.set_tqdm_hook(
        lambda tqdm, args, kwargs: tqdm(*args, **kwargs | {"disable": True})
    )
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(previous_hook)


@contextmanager
def translate_load_errors(backbone: PretrainedBackbone) -> Iterator[None]:
    """Hide the libraries' output, and convert their errors to `ModelFormatError`."""
    try:
        with hide_library_output(), translate_oom_error():
            yield
    except LifelongError:
        raise
    except Exception as error:  # the libraries raise every built-in type
        reason = " ".join(str(error).split())[:400]
        if "ignore_mismatched_sizes" in reason:
            reason = "the shapes of its weights do not match config.json."
        raise ModelFormatError(f'The backbone "{backbone.name}" cannot be loaded: {reason}') from None


def _check_weights(backbone: PretrainedBackbone, model: PretrainedModel) -> None:
    """Raise `ModelFormatError` if the checkpoint has only some weights of a component, such as the encoder.

    A component that is absent, such as a pooler or a decoder, may be unused. Its weights become NaN, so that an output
    that depends on them is detected. sentence-transformers discards the loading report, so this reads the flag that
    transformers sets on each tensor that it loads.
    """
    tensors = {name: tensor for name, tensor in model.state_dict(keep_vars=True).items() if tensor.is_floating_point()}
    loaded = {name: tensor for name, tensor in tensors.items() if getattr(tensor, "_is_hf_initialized", False)}
    computed_patterns = model._keys_to_ignore_on_load_missing or ()
    model.missing_weight_names = [
        name for name in tensors if name not in loaded and not any(re.search(key, name) for key in computed_patterns)
    ]
    use_counts = Counter(map(id, loaded.values()))  # an absent decoder still shares the encoder's embeddings
    components = {name.partition(".")[0] for name, tensor in loaded.items() if use_counts[id(tensor)] == 1}
    for name in model.missing_weight_names:
        if name.partition(".")[0] in components and not _OPTIONAL_WEIGHT_PATTERN.search(name):
            raise create_weights_error(backbone, model)
        tensors[name].detach().fill_(torch.nan)


def get_missing_weight_names(model: PretrainedModel) -> list[str]:
    """Return the names of the weights of `model` and its submodules that were not in their checkpoints."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return [name for module in modules for name in getattr(module, "missing_weight_names", ())]


def create_weights_error(backbone: PretrainedBackbone, model: PretrainedModel) -> ModelFormatError:
    """Create the error for a model that lacks weights, or whose output is not finite."""
    if names := get_missing_weight_names(model):
        return ModelFormatError(
            f'The weights of the backbone "{backbone.name}" do not match its architecture: the checkpoint lacks '
            f"{format_names(names, 3)}. Save it again with save_pretrained, or pass another `backbone`."
        )
    return ModelFormatError(f'The backbone "{backbone.name}" computes NaN or infinity. Pass another `backbone`.')


@lru_cache(maxsize=2)
def load_transformer(
    backbone: PretrainedBackbone, device: torch.device, dtype: torch.dtype, role: ModelRole
) -> PretrainedModel:
    """Load a transformers or timm model. All learners in a process use the same instance."""
    if "pretrained_cfg" in backbone.read_config("config.json"):
        require_extra("timm", "timm")
    with translate_load_errors(backbone):
        import transformers

        config = transformers.AutoConfig.from_pretrained(backbone.directory, trust_remote_code=False)
        model_class = transformers.AutoModelForCausalLM if role == "causal" else transformers.AutoModel
        if role == "embedding":
            architecture = (config.architectures or [""])[0]
            if architecture.endswith("WithProjection"):  # one tower of CLIP, whose projection AutoModel drops
                model_class = getattr(transformers, architecture)
            if config.model_type == "vit_mae":
                config.mask_ratio = 0.0
        model = model_class.from_pretrained(backbone.directory, config=config, dtype=dtype, trust_remote_code=False)
    _check_weights(backbone, model)
    if role == "causal":  # with a non-contiguous input, the output layer would copy its weights for every row
        model.get_output_embeddings().register_forward_pre_hook(lambda _, args: (args[0].contiguous(),))
    return model.to(device).eval().requires_grad_(False)


@lru_cache(maxsize=2)
def load_sentence_transformer(backbone: PretrainedBackbone, device: torch.device, dtype: torch.dtype) -> Any:
    """Load a `SentenceTransformer`. All learners in a process use the same instance."""
    with translate_load_errors(backbone):
        from sentence_transformers import SentenceTransformer
        from sentence_transformers.base.modules import Transformer

        model = SentenceTransformer(
            str(backbone.directory),
            device="cpu",
            local_files_only=True,
            trust_remote_code=False,
            model_kwargs={"dtype": dtype},
        )
    for module in model.modules():
        if isinstance(module, Transformer):
            _check_weights(backbone, module.model)
    return model.to(device, dtype).eval().requires_grad_(False)
