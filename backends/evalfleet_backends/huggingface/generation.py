"""Generates text with a causal or sequence-to-sequence transformers model."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import torch

from evalfleet_backends.errors import BackendError, ErrorAction, ErrorCode
from evalfleet_backends.huggingface.loading import PretrainedLoader, transformers_module
from evalfleet_schemas.messages import Message, require_text
from evalfleet_schemas.requests import ModelBinding, Request, Response

DEFAULT_MAX_OUTPUT_TOKENS = 256
_MIN_REUSED_PREFIX_TOKENS = 16
_SAMPLING_PARAMS = ("temperature", "top_p", "top_k")
# The rest of a model's generation_config is dropped: no param could turn it off, beams and
# multiple sequences break the row-per-prompt layout, and penalties count a batch's padding.
_KEPT_SETTINGS = (
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "decoder_start_token_id",
    "forced_bos_token_id",
    "bad_words_ids",
    "suppress_tokens",
    "begin_suppress_tokens",
)


class TextGenerator:
    def __init__(self, binding: ModelBinding) -> None:
        pretrained = PretrainedLoader(binding)
        self._name = pretrained.name
        self._is_seq2seq = pretrained.config.is_encoder_decoder
        self._model = pretrained.load_language_model()
        published_config = self._model.generation_config
        self._model.generation_config = transformers_module.GenerationConfig(
            **{name: getattr(published_config, name) for name in _KEPT_SETTINGS}
        )
        self._default_sampling = {"temperature": 0}
        if published_config.do_sample:
            self._default_sampling = {
                name: getattr(published_config, name) for name in _SAMPLING_PARAMS
            }
        self._tokenizer = pretrained.load_tokenizer(
            padding_side="right" if self._is_seq2seq else "left"
        )
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token
        self._context_length = pretrained.context_length
        # Padding after a shared prefix would corrupt sliding-window and stateful layers.
        layer_types = pretrained.list_cache_layer_types()
        self.reuses_prefix = layer_types == {transformers_module.DynamicLayer}
        eos_token_ids = self._model.generation_config.eos_token_id
        if not isinstance(eos_token_ids, list):
            eos_token_ids = [eos_token_ids]
        self._eos_token_ids = {*eos_token_ids, self._tokenizer.eos_token_id}

    def run_batch(
        self, binding: ModelBinding, requests: Sequence[Request]
    ) -> list[Response | BackendError]:
        """Return a response for each request, or an error if its prompt exceeds the context."""
        max_output_tokens = binding.max_output_tokens or DEFAULT_MAX_OUTPUT_TOKENS
        max_input_tokens = self._context_length - (0 if self._is_seq2seq else max_output_tokens)
        prompts = [self._encode_prompt(request.messages, binding.params) for request in requests]
        valid_prompts = [prompt for prompt in prompts if len(prompt) <= max_input_tokens]
        torch.manual_seed(int(requests[0].key[:15], 16))
        responses = iter(self._generate_responses(valid_prompts, max_output_tokens, binding.params))
        outcomes: list[Response | BackendError] = []
        for prompt in prompts:
            if len(prompt) <= max_input_tokens:
                outcomes.append(next(responses))
            else:
                detail = f"{len(prompt)} tokens, and the limit is {max_input_tokens}"
                outcomes.append(BackendError(ErrorAction.FAIL, ErrorCode.PROMPT_TOO_LONG, detail))
        return outcomes

    def _encode_prompt(self, messages: Sequence[Message], params: dict[str, Any]) -> list[int]:
        if self._tokenizer.chat_template:
            turns = [{"role": role, "content": content} for role, content in require_text(messages)]
            options = {"enable_thinking": False} if params.get("reasoning_effort") == "none" else {}
            encoded = self._tokenizer.apply_chat_template(
                turns, add_generation_prompt=True, **options
            )
        else:
            encoded = self._tokenizer("\n".join(content for _, content in require_text(messages)))
        return list(encoded["input_ids"])

    def _generate_responses(
        self, prompts: list[list[int]], max_output_tokens: int, params: dict[str, Any]
    ) -> list[Response]:
        if not prompts:
            return []
        stop = params.get("stop") or []
        stop_sequences = [stop] if isinstance(stop, str) else stop
        has_sampling_params = any(params.get(name) is not None for name in _SAMPLING_PARAMS)
        options = _build_sampling_options(params if has_sampling_params else self._default_sampling)

        def find_stopped_rows(tokens: Any, scores: Any) -> Any:
            """Replaces `stop_strings`, which rejects text outside the vocabulary (T5's newline)."""
            texts = self._tokenizer.batch_decode(tokens[:, output_start:], skip_special_tokens=True)
            is_stopped = [any(sequence in text for sequence in stop_sequences) for text in texts]
            return tokens.new_tensor(is_stopped).bool()

        with torch.inference_mode():
            inputs = self._build_batch_inputs(prompts)
            output_start = 1 if self._is_seq2seq else inputs["input_ids"].shape[1]
            output = self._model.generate(
                **inputs,
                **options,
                stopping_criteria=[find_stopped_rows] if stop_sequences else None,
                max_new_tokens=max_output_tokens,
                pad_token_id=self._tokenizer.pad_token_id,
                return_dict_in_generate=True,
                output_logits=bool(params.get("logprobs")),
            )
        responses = []
        for row, token_ids in enumerate(output.sequences[:, output_start:].tolist()):
            response = self._decode_response(prompts[row], token_ids, stop_sequences)
            if output.logits:
                steps = zip(token_ids[: response.output_tokens], output.logits, strict=False)
                top_count = params.get("top_logprobs") or 0
                response.logprobs = [
                    self._format_logprobs(token_id, logits[row], top_count)
                    for token_id, logits in steps
                ]
            responses.append(response)
        return responses

    def _build_batch_inputs(self, prompts: list[list[int]]) -> dict[str, Any]:
        """Pad `prompts`, and compute the key-value cache of their shared prefix only once."""
        # Each prompt keeps its last token, which generation needs as input.
        columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
        prefix = [column[0] for column in takewhile(_are_all_equal, columns)]
        if not self.reuses_prefix or len(prompts) < 2 or len(prefix) < _MIN_REUSED_PREFIX_TOKENS:
            prefix = []
        suffixes = {"input_ids": [prompt[len(prefix) :] for prompt in prompts]}
        inputs = dict(self._tokenizer.pad(suffixes, return_tensors="pt").to(self._model.device))
        if prefix:
            prefix_ids = torch.tensor([prefix] * len(prompts), device=self._model.device)
            prefix_mask = torch.ones_like(prefix_ids)
            inputs["cache"] = self._model.base_model(prefix_ids[:1], use_cache=True).past_key_values
            inputs["cache"].batch_repeat_interleave(len(prompts))
            inputs["input_ids"] = torch.cat([prefix_ids, inputs["input_ids"]], 1)
            inputs["attention_mask"] = torch.cat([prefix_mask, inputs["attention_mask"]], 1)
        return inputs

    def _format_logprobs(self, sampled_id: int, logits: Any, top_count: int) -> dict[str, Any]:
        """Return one step's log probabilities in OpenAI's format, in which they are stored."""
        logprobs = logits.float().log_softmax(-1)

        def format_token(token_id: int) -> dict[str, Any]:
            return {"token": self._decode_token(token_id), "logprob": logprobs[token_id].item()}

        top_ids = logprobs.topk(top_count).indices.tolist()
        return format_token(sampled_id) | {"top_logprobs": list(map(format_token, top_ids))}

    def _decode_token(self, token_id: int) -> str:
        """Decode a token with its leading space, which SentencePiece drops from a single token."""
        text = str(self._tokenizer.decode([token_id]))
        has_space = (self._tokenizer.convert_ids_to_tokens(token_id) or "").startswith("▁")
        return f" {text.lstrip()}" if has_space else text

    def _decode_response(
        self, prompt: list[int], token_ids: list[int], stop_sequences: list[str]
    ) -> Response:
        """Decode `token_ids` up to the first end-of-sequence token or stop sequence."""
        content_ids = list(takewhile(lambda token: token not in self._eos_token_ids, token_ids))
        has_eos_token = len(content_ids) < len(token_ids)
        full_text = text = self._tokenizer.decode(content_ids, skip_special_tokens=True)
        for stop_sequence in stop_sequences:
            text = text.partition(stop_sequence)[0]
        return Response(
            text=text,
            finish="stop" if has_eos_token or text != full_text else "length",
            input_tokens=len(prompt),
            output_tokens=min(len(content_ids) + 1, len(token_ids)),
            model=self._name,
        )


def _build_sampling_options(params: dict[str, Any]) -> dict[str, Any]:
    """Return options in which unset params have no effect; transformers defaults to top_k=50."""
    temperature, top_p, top_k = map(params.get, _SAMPLING_PARAMS)
    if temperature == 0:
        return {"do_sample": False}
    return {
        "do_sample": True,
        "temperature": 1.0 if temperature is None else float(temperature),
        "top_p": 1.0 if top_p is None else float(top_p),
        "top_k": top_k or 0,
    }


def _are_all_equal(tokens: tuple[int, ...]) -> bool:
    return len(set(tokens)) == 1
