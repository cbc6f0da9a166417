"""Computes the log-likelihood of continuations with a causal or sequence-to-sequence model."""

import inspect
import math
from collections import defaultdict
from collections.abc import Sequence
from copy import deepcopy
from itertools import batched
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from evalfleet_backends.errors import BackendError, ErrorAction, ErrorCode
from evalfleet_backends.huggingface.loading import PretrainedLoader, transformers_module
from evalfleet_backends.likelihood import get_context_and_continuation
from evalfleet_schemas.errors import InputError
from evalfleet_schemas.requests import ModelBinding, Request, Response

type Tokens = tuple[int, ...]

# These bound the memory of one forward pass, unless a single continuation exceeds them.
_MAX_BATCH_TOKENS = 16_384  # including those in the key-value cache
_MAX_BATCH_LOGIT_POSITIONS = 1024
_ATTENTION_LAYERS = {DynamicLayer, DynamicSlidingWindowLayer}


class LikelihoodScorer:
    """Evaluates each context once, and then its continuations in a batch.

    Padding only ever follows a row's last token, so that it cannot affect any architecture.
    """

    def __init__(self, binding: ModelBinding) -> None:
        pretrained = PretrainedLoader(binding)
        _validate_architecture(pretrained.config)
        self._name = pretrained.name
        self._is_seq2seq = pretrained.config.is_encoder_decoder
        self._context_length = pretrained.context_length
        self._model = pretrained.load_language_model()
        self._tokenizer = pretrained.load_tokenizer()
        # The state of a recurrent layer cannot be cropped to a prefix, nor repeated for a batch.
        layer_types = pretrained.list_cache_layer_types()
        self._has_key_value_cache = (
            bool(layer_types)
            and layer_types <= _ATTENTION_LAYERS
            and "cache" in inspect.signature(self._model.forward).parameters
        )

    def run_batch(
        self, binding: ModelBinding, requests: Sequence[Request]
    ) -> list[Response | BackendError]:
        pairs = [self._encode_pair(*get_context_and_continuation(r.messages)) for r in requests]
        errors = [self._check_lengths(*pair) for pair in pairs]
        continuations_by_context: defaultdict[Tokens, list[Tokens]] = defaultdict(list)
        for (context, continuation), error in zip(pairs, errors, strict=True):
            if not error:
                continuations_by_context[context].append(continuation)

        log_likelihoods: dict[tuple[Tokens, Tokens], float] = {}
        prefix_cache = _PrefixCache(self._model)
        with torch.inference_mode():
            # In sorted order, consecutive contexts share the longest prefixes.
            for context, continuations in sorted(continuations_by_context.items()):
                state = self._evaluate_context(context, prefix_cache)
                for batch in self._split_into_batches(context, continuations):
                    logits = self._compute_logits(context, state, batch)
                    for continuation, row_logits in zip(batch, logits, strict=True):
                        log_likelihoods[context, continuation] = _sum_logprobs(
                            row_logits, continuation
                        )
        return [
            error or self._build_response(log_likelihoods[pair], sum(map(len, pair)))
            for pair, error in zip(pairs, errors, strict=True)
        ]

    def _encode_pair(self, context: str, continuation: str) -> tuple[Tokens, Tokens]:
        """Tokenize as lm-evaluation-harness does: jointly, unless the model has an encoder."""
        if self._is_seq2seq:
            continuation_ids = self._tokenizer.encode(continuation, add_special_tokens=False)
            return tuple(self._tokenizer.encode(context)), tuple(continuation_ids)
        context_ids = self._encode_causal_text(context)
        return context_ids, self._encode_causal_text(context + continuation)[len(context_ids) :]

    def _encode_causal_text(self, text: str) -> Tokens:
        """Keep the special tokens that the tokenizer prepends, unless `text` has its own."""
        bos_token = self._tokenizer.bos_token
        encoded = self._tokenizer(
            text,
            add_special_tokens=not (bos_token and text.startswith(bos_token)),
            return_special_tokens_mask=True,
        )
        token_ids, is_added = encoded["input_ids"], encoded["special_tokens_mask"]
        while token_ids and is_added[len(token_ids) - 1]:
            token_ids.pop()
        return tuple(token_ids)

    def _check_lengths(self, context: Tokens, continuation: Tokens) -> BackendError | None:
        if not (context and continuation):
            detail = f"the {'option' if context else 'prompt'} has no tokens"
            return BackendError(ErrorAction.FAIL, ErrorCode.REQUEST_REJECTED, detail)
        length = len(context) + len(continuation) - 1  # the last token is only predicted
        if self._is_seq2seq:
            length = max(len(context), len(continuation))
        if length > self._context_length:
            detail = f"{length} tokens, and the limit is {self._context_length}"
            return BackendError(ErrorAction.FAIL, ErrorCode.PROMPT_TOO_LONG, detail)
        return None

    def _evaluate_context(self, context: Tokens, prefix_cache: _PrefixCache) -> Any:
        """Return the encoder's output, the key-value cache up to the last token, or None."""
        if self._is_seq2seq:
            input_ids = _pad_rows([context], self._model.device)
            return self._model.get_encoder()(input_ids=input_ids).last_hidden_state
        if self._has_key_value_cache and len(context) > 1:
            return prefix_cache.evaluate_tokens(context[:-1])
        return None

    def _split_into_batches(
        self, context: Tokens, continuations: list[Tokens]
    ) -> list[tuple[Tokens, ...]]:
        longest = max(map(len, continuations))
        is_context_evaluated = self._is_seq2seq or self._has_key_value_cache
        logit_positions = longest if is_context_evaluated else len(context) + longest
        batch_size = min(
            _MAX_BATCH_TOKENS // (len(context) + longest),
            _MAX_BATCH_LOGIT_POSITIONS // logit_positions,
        )
        return list(batched(sorted(continuations, key=len), max(1, batch_size), strict=False))

    def _compute_logits(self, context: Tokens, state: Any, continuations: Sequence[Tokens]) -> Any:
        """Return logits whose position `i` of each row predicts that continuation's token `i`."""
        device = self._model.device
        if self._is_seq2seq:
            hidden_states = state.expand(len(continuations), -1, -1)
            encoder_outputs = transformers_module.modeling_outputs.BaseModelOutput(hidden_states)
            labels = _pad_rows(continuations, device)
            return self._model(encoder_outputs=encoder_outputs, labels=labels).logits
        if state is None:
            input_ids = _pad_rows([context + tokens[:-1] for tokens in continuations], device)
            return self._model(input_ids, use_cache=False).logits[:, len(context) - 1 :]
        cache = deepcopy(state)
        cache.batch_repeat_interleave(len(continuations))
        input_ids = _pad_rows([context[-1:] + tokens[:-1] for tokens in continuations], device)
        return self._model(input_ids, cache=cache, use_cache=True).logits

    def _build_response(self, log_likelihood: float, token_count: int) -> Response | BackendError:
        if not math.isfinite(log_likelihood):
            detail = f"the log-likelihood is {log_likelihood}; try another `dtype`"
            return BackendError(ErrorAction.FAIL, ErrorCode.REQUEST_REJECTED, detail)
        return Response(text=repr(log_likelihood), input_tokens=token_count, model=self._name)


class _PrefixCache:
    """The key-value cache of the latest context, which the next one reuses as far as they agree."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._tokens: Tokens = ()
        self._cache: Any = None

    def evaluate_tokens(self, tokens: Tokens) -> Any:
        """Return the cache of `tokens`, which is valid until the next call."""
        shared_count = 0
        for previous_token, token in zip(self._tokens, tokens, strict=False):
            if previous_token != token:
                break
            shared_count += 1
        if not shared_count:
            # Without a config, a sliding-window layer keeps all positions, and so can be cropped.
            self._cache = transformers_module.DynamicCache()
        elif shared_count < len(self._tokens):
            self._cache.crop(shared_count - len(self._tokens))
        if shared_count < len(tokens):
            input_ids = _pad_rows([tokens[shared_count:]], self._model.device)
            self._model.base_model(input_ids, cache=self._cache, use_cache=True)
        self._tokens = tokens
        return self._cache


def _validate_architecture(config: Any) -> None:
    """Refuse a model such as BERT, which loads as a causal one but sees the token it predicts."""
    is_decoder = config.is_encoder_decoder or getattr(config, "is_decoder", False)
    if type(config) in transformers_module.MODEL_FOR_MASKED_LM_MAPPING and not is_decoder:
        raise InputError(
            f"{config.model_type} is a masked language model; `method: likelihood` needs a causal "
            "or sequence-to-sequence one"
        )


def _pad_rows(rows: Sequence[Tokens], device: Any) -> Any:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(device)


def _sum_logprobs(logits: Any, tokens: Tokens) -> float:
    logprobs = logits[: len(tokens)].float().log_softmax(-1)
    return math.fsum(logprobs[range(len(tokens)), list(tokens)].tolist())
