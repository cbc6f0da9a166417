"""Loading and decoding, with tiny random models."""

import json

import pytest
lazy import tokenizers
lazy import torch
lazy import transformers

from evalfleet_backends.http.credentials import ProviderSettings
from evalfleet_backends.huggingface.params import validate_local_params
from evalfleet_backends.registry import resolve_target
from evalfleet_schemas.errors import InputError
from evalfleet_schemas.requests import ModelBinding, Request, TrainingPayload
lazy from evalfleet_backends.baselines import training
lazy from evalfleet_backends.baselines.hyperparameters import resolve_hyperparameters
lazy from evalfleet_backends.huggingface import encoders
lazy from evalfleet_backends.huggingface.generation import TextGenerator

VOCABULARY = ["<end>", *(f"w{number}" for number in range(199))]
SIZES = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
REQUESTS = [Request("0" * 32, [("user", text)]) for text in ("w1 w2 w3 w4", "w5", "w6 w7")]


def save_checkpoint(directory, model, omitted="no such weight", **generation_settings):
    state = {name: value for name, value in model.state_dict().items() if omitted not in name}
    model.save_pretrained(directory, state_dict=state)
    (directory / "generation_config.json").write_text(json.dumps(generation_settings))
    vocabulary = {word: index for index, word in enumerate(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", pad_token="<end>"
    ).save_pretrained(directory)


def create_binding(directory, kind="chat", **params):
    target = resolve_target(f"local/{directory}", ProviderSettings({}), directory)
    return ModelBinding(kind=kind, target=target, params=params)


def generate_responses(directory, requests=REQUESTS, **params):
    binding = create_binding(directory, **params)
    return TextGenerator(binding).run_batch(binding, requests)


def create_llama():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))


def create_bert():
    return transformers.BertModel(transformers.BertConfig(**SIZES))


def test_generation_refuses_a_missing_head(tmp_path):
    save_checkpoint(tmp_path, create_llama(), omitted="lm_head")
    with pytest.raises(InputError, match=r"lacks 1 of the weights .* lm_head\.weight"):
        generate_responses(tmp_path)


@pytest.mark.parametrize("encoder", ["Embedder", "BertScorer", "SpanExtractor"])
def test_encoders_refuse_missing_weights(tmp_path, encoder):
    save_checkpoint(tmp_path, create_bert(), omitted="attention.self.query")
    with pytest.raises(InputError, match=r"lacks .*attention\.self\.query"):
        getattr(encoders, encoder)(create_binding(tmp_path, layer=1))


def test_missing_pooler_is_accepted_and_missing_span_head_is_not(tmp_path):
    save_checkpoint(tmp_path, create_bert(), omitted="pooler")
    binding = create_binding(tmp_path, "embed")
    request = Request("0" * 32, [("user", "w1 w2"), ("user", "w1 w2")])
    assert json.loads(encoders.Embedder(binding).run_batch(binding, [request])[0].text) == [1]
    with pytest.raises(InputError, match="qa_outputs"):
        encoders.SpanExtractor(binding)


def test_bert_baseline_refuses_missing_encoder_weights(tmp_path):
    save_checkpoint(tmp_path, create_bert(), omitted="attention.self.query")
    resolved = resolve_hyperparameters("bert", {"checkpoint": str(tmp_path)}, [], tmp_path)
    payload = TrainingPayload(texts=["w1", "w2"], labels=[0, 1], tests=["w1"], classes=2, seed=1)
    with pytest.raises(InputError, match=r"lacks 2 .*attention\.self\.query"):
        training.train_network("bert", resolved, payload)


@pytest.mark.parametrize(
    "generation_settings",
    [
        {"num_beams": 3, "num_return_sequences": 2},
        {"repetition_penalty": 0.1, "no_repeat_ngram_size": 3},
        {"forced_eos_token_id": 0, "max_time": 1e-9},
    ],
)
def test_generation_config_changes_no_reply_or_logprob(tmp_path, generation_settings):
    params = {"max_tokens": 5, "logprobs": True}
    save_checkpoint(tmp_path / "plain", create_llama())
    save_checkpoint(tmp_path / "configured", create_llama(), **generation_settings)
    responses = generate_responses(tmp_path / "configured", **params)
    for request, response in zip(REQUESTS, responses, strict=True):
        (expected,) = generate_responses(tmp_path / "plain", [request], **params)
        assert (response.text, response.finish) == (expected.text, expected.finish)
        assert [token["logprob"] for token in response.logprobs] == pytest.approx(
            [token["logprob"] for token in expected.logprobs], abs=1e-4
        )


@pytest.mark.parametrize(
    ("generation_settings", "params", "expected_range"),
    [
        ({}, {}, range(1, 2)),
        ({}, {"temperature": 2}, range(51, 201)),
        ({}, {"top_p": 1}, range(51, 201)),
        ({}, {"top_k": 3}, range(3, 4)),
        ({"do_sample": True}, {}, range(51, 201)),
        ({"do_sample": True, "top_k": 3}, {}, range(3, 4)),
        ({"do_sample": True, "top_k": 3}, {"temperature": 1}, range(51, 201)),
        ({"do_sample": True}, {"temperature": 0}, range(1, 2)),
    ],
)
def test_sampling_is_restricted_only_as_configured(
    tmp_path, generation_settings, params, expected_range
):
    save_checkpoint(tmp_path, create_llama(), **generation_settings)
    responses = generate_responses(tmp_path, REQUESTS[:1] * 200, max_tokens=1, **params)
    assert len({response.text for response in responses}) in expected_range


def test_context_length_comes_from_the_nested_text_config(tmp_path):
    text = SIZES | {"max_position_embeddings": 32, "num_key_value_heads": 1, "head_dim": 8}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=SIZES | {"image_size": 28}, mm_tokens_per_image=1
    )
    save_checkpoint(tmp_path, transformers.Gemma3ForConditionalGeneration(config), "vision_tower")
    requests = [Request("0" * 32, [("user", "w1 " * length)]) for length in (30, 31)]
    response, error = generate_responses(tmp_path, requests, max_tokens=2)
    assert response.input_tokens == 30
    assert error.detail == "31 tokens, and the limit is 30"


@pytest.mark.parametrize("params", [{}, {"dtype": "bfloat16"}])
def test_precision_does_not_depend_on_the_device(tmp_path, monkeypatch, params):
    save_checkpoint(tmp_path, create_llama().half())
    accelerator = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: accelerator)
    model = TextGenerator(create_binding(tmp_path, **params))._model
    assert model.dtype == getattr(torch, params.get("dtype", "float32"))


@pytest.mark.parametrize("params", [{"temperature": "hot"}, {"top_p": 2}, {"top_k": 1.5}])
def test_invalid_sampling_param_is_refused(params):
    with pytest.raises(InputError, match=f"{next(iter(params))} must be"):
        validate_local_params("chat", params)


def test_reasoning_effort_none_disables_the_templates_thinking(tmp_path):
    save_checkpoint(tmp_path, create_llama())
    template = "{{ messages[0].content }}{% if enable_thinking is false %} w8 w9{% endif %}"
    (tmp_path / "chat_template.jinja").write_text(template)
    for params, token_count in (({}, 4), ({"reasoning_effort": "none"}, 6)):
        validate_local_params("chat", params)
        assert generate_responses(tmp_path, max_tokens=1, **params)[0].input_tokens == token_count
