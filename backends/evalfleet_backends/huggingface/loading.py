"""Loads a target's weights with transformers."""

from typing import Any

import torch
import transformers

from evalfleet_backends.huggingface import weights
from evalfleet_schemas.requests import ModelBinding

transformers_module: Any = transformers
transformers_module.logging.set_verbosity_error()
transformers_module.logging.disable_progress_bar()

_DEFAULT_CONTEXT_LENGTH = 8192  # T5's positions are relative, so only memory limits its input


class PretrainedLoader:
    def __init__(self, binding: ModelBinding) -> None:
        self._binding = binding
        self._load_options = weights.build_load_options(binding.target)
        self.name = f"{binding.target.model}@{binding.target.revision[:19]}"
        self.config = transformers_module.AutoConfig.from_pretrained(
            binding.target.model, **self._load_options
        )

    @property
    def context_length(self) -> int:
        position_count = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        return position_count or _DEFAULT_CONTEXT_LENGTH

    def list_cache_layer_types(self) -> set[type]:
        """Return the classes of a causal model's cache layers; none for other models."""
        if self.config.is_encoder_decoder:
            return set()
        return set(map(type, transformers_module.DynamicCache(config=self.config).layers))

    def load_language_model(self) -> Any:
        if self.config.is_encoder_decoder:
            return self.load_model(transformers_module.AutoModelForSeq2SeqLM)
        return self.load_model(transformers_module.AutoModelForCausalLM)

    def load_model(self, model_class: Any, **options: Any) -> Any:
        """Load onto the accelerator if there is one. Raises InputError for missing weights."""
        device = torch.accelerator.current_accelerator(check_available=True)
        model, loading_info = model_class.from_pretrained(
            self._binding.target.model,
            use_safetensors=True,
            output_loading_info=True,
            # The cache key does not include the device, so the default must not depend on it.
            dtype=self._binding.params.get("dtype", "float32"),
            **self._load_options,
            **options,
        )
        weights.check_missing_weights(loading_info["missing_keys"], type(model).__name__)
        return model.to(device or "cpu")

    def load_tokenizer(self, **options: Any) -> Any:
        name = self._binding.target.model
        return transformers_module.AutoTokenizer.from_pretrained(
            name, **self._load_options, **options
        )
