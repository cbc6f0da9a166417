"""Trains the neural baselines: the small networks and BERT."""

import math
import re
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
lazy import transformers

from evalfleet_backends.baselines.networks import NETWORKS
from evalfleet_backends.huggingface import weights
from evalfleet_schemas.requests import Target, TrainingPayload
from evalfleet_schemas.unicode_ranges import CJK_RANGES

_WORD = re.compile(rf"[{CJK_RANGES}]|[^\W\d{CJK_RANGES}]+|\d+|\S")
_UNKNOWN_ID = 1  # 0 is padding
_PREDICTION_BATCH_SIZE = 64
_BATCHES_PER_BUCKET = 4
_WORD_DROPOUT = 0.15  # so that the vector for unknown words is trained too


class TrainableModel(NamedTuple):
    model: Any
    encode_text: Callable[[str], list[int]]
    compute_logits: Callable[[list[list[int]]], Any]
    batch_size: int
    min_steps: int  # a few epochs of a small set would end before anything is learned


def train_network(method: str, hyperparameters: dict[str, Any], payload: TrainingPayload) -> Any:
    """Train a network, and return a tensor of the test texts' class probabilities."""
    torch.manual_seed(payload.seed)
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if method == "bert":
        trainable = _build_bert(hyperparameters, payload, device)
    else:
        trainable = _build_small_network(method, hyperparameters, payload, device)
    trainable.model.to(device)
    _run_training_loop(trainable, hyperparameters, payload, device)
    return _predict_probabilities(trainable, payload.tests)


def _run_training_loop(
    trainable: TrainableModel,
    hyperparameters: dict[str, Any],
    payload: TrainingPayload,
    device: Any,
) -> None:
    sequences = [trainable.encode_text(text) for text in payload.texts]
    labels = torch.tensor(payload.labels, device=device)
    steps_per_epoch = math.ceil(len(sequences) / trainable.batch_size)
    step_count = max(trainable.min_steps, hyperparameters["epochs"] * steps_per_epoch)
    parameters = [p for p in trainable.model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(parameters, hyperparameters["learning_rate"], fused=True)
    # Linear warm-up over the first tenth of the steps, then linear decay.
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(10 * (step + 1) / step_count, 1 - step / step_count)
    )

    trainable.model.train()
    batches: list[list[int]] = []
    for _ in range(step_count):
        batches = batches or _make_epoch_batches(sequences, trainable.batch_size)
        batch = batches.pop()
        logits = trainable.compute_logits([sequences[index] for index in batch])
        torch.nn.functional.cross_entropy(logits, labels[batch]).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def _predict_probabilities(trainable: TrainableModel, texts: list[str]) -> Any:
    trainable.model.eval()
    sequences = [trainable.encode_text(text) for text in texts]
    order_by_length = torch.tensor([len(sequence) for sequence in sequences]).argsort(stable=True)
    with torch.inference_mode():
        probabilities = [
            trainable.compute_logits([sequences[index] for index in batch]).softmax(1).cpu()
            for batch in order_by_length.split(_PREDICTION_BATCH_SIZE)
        ]
    return torch.cat(probabilities)[order_by_length.argsort()]


def _make_epoch_batches(sequences: list[list[int]], batch_size: int) -> list[list[int]]:
    """Return one epoch's shuffled batches of indices, bucketed by length to reduce padding."""
    batches = []
    for bucket in torch.randperm(len(sequences)).split(_BATCHES_PER_BUCKET * batch_size):
        indices = sorted(bucket.tolist(), key=lambda index: len(sequences[index]))
        for start in range(0, len(indices), batch_size):
            batches.append(indices[start : start + batch_size])
    return [batches[index] for index in torch.randperm(len(batches))]


def _pad_sequences(sequences: list[list[int]], padding_id: int, device: Any) -> Any:
    max_length = max(map(len, sequences))
    padded = [sequence + [padding_id] * (max_length - len(sequence)) for sequence in sequences]
    return torch.tensor(padded, device=device)


def _build_small_network(
    method: str, hyperparameters: dict[str, Any], payload: TrainingPayload, device: Any
) -> TrainableModel:
    def split_terms(text: str) -> list[str]:
        words = _WORD.findall(text.lower())[: hyperparameters["max_length"]]
        return words + list(map(" ".join, pairwise(words))) if method == "fasttext" else words

    torch.set_num_threads(1)  # for networks this small, threads cost more than they save
    unique_terms = dict.fromkeys(term for text in payload.texts for term in split_terms(text))
    vocabulary = {term: token_id for token_id, term in enumerate(unique_terms, _UNKNOWN_ID + 1)}
    model = NETWORKS[method](len(vocabulary) + 2, hyperparameters["width"], payload.classes)

    def encode_text(text: str) -> list[int]:
        token_ids = [vocabulary.get(term, _UNKNOWN_ID) for term in split_terms(text)]
        if method == "fasttext":
            token_ids = [token_id for token_id in token_ids if token_id != _UNKNOWN_ID]
        return token_ids or [_UNKNOWN_ID]

    def compute_logits(sequences: list[list[int]]) -> Any:
        tokens = _pad_sequences(sequences, 0, device)
        if model.training:
            is_dropped = (torch.rand(tokens.shape, device=device) < _WORD_DROPOUT) & (tokens > 0)
            tokens = tokens.masked_fill(is_dropped, _UNKNOWN_ID)
        return model(tokens)

    return TrainableModel(model, encode_text, compute_logits, batch_size=32, min_steps=100)


def _build_bert(
    hyperparameters: dict[str, Any], payload: TrainingPayload, device: Any
) -> TrainableModel:
    name, revision = hyperparameters["checkpoint"], hyperparameters["revision"]
    load_options = weights.build_load_options(
        Target(provider="local", endpoint="", model=name, revision=revision)
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **load_options)
    model, loading_info = transformers.AutoModelForSequenceClassification.from_pretrained(
        name,
        num_labels=payload.classes,
        use_safetensors=True,
        dtype=torch.float32,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        **load_options,
    )
    # Only the classification head, which is outside the base model, may start at random.
    uninitialized_names = [
        *loading_info["missing_keys"],
        *(name for name, *_ in loading_info["mismatched_keys"]),
    ]
    prefix = f"{model.base_model_prefix}."
    weights.check_missing_weights(
        (name for name in uninitialized_names if name.startswith(prefix)), type(model).__name__
    )
    # Freeze the embeddings: a fifth of the weights, few of which a small training set updates.
    model.get_input_embeddings().requires_grad_(False)
    uses_bfloat16 = device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))

    def encode_text(text: str) -> list[int]:
        return list(
            tokenizer(text, truncation=True, max_length=hyperparameters["max_length"])["input_ids"]
        )

    def compute_logits(sequences: list[list[int]]) -> Any:
        mask = _pad_sequences([[1] * len(sequence) for sequence in sequences], 0, device)
        with torch.autocast("cpu", torch.bfloat16, enabled=uses_bfloat16):
            return model(
                _pad_sequences(sequences, tokenizer.pad_token_id, device), attention_mask=mask
            ).logits.float()

    return TrainableModel(model, encode_text, compute_logits, batch_size=16, min_steps=50)
