"""Log-likelihoods of tiny random models, against one unpadded forward pass for each option."""

import pytest
lazy import tokenizers
lazy import torch
lazy import transformers

from evalfleet_schemas.errors import InputError
from evalfleet_schemas.requests import Request
from tests.backends.huggingface.test_checkpoints import (
    SIZES,
    VOCABULARY,
    create_binding,
    create_llama,
    save_checkpoint,
)
lazy from evalfleet_backends.huggingface import likelihood

EXAMPLES = "w1 w2 w3 w4 w5 w6 w7 w8"
CONTEXTS = [f"{EXAMPLES} w9 w10", f"{EXAMPLES} w11", EXAMPLES, f"{EXAMPLES} w9 w12 w13", "w20"]
PAIRS = [(context, option) for option in (" w30 w31 w32", " w33", " w1 w2") for context in CONTEXTS]
ARCHITECTURES = {
    "llama": SIZES,
    "gpt2": SIZES,
    "mistral": SIZES | {"sliding_window": 4, "num_key_value_heads": 1},
    "mamba": SIZES,
    "openai-gpt": SIZES,  # it has no cache, and ignores the argument
    "t5": {"vocab_size": len(VOCABULARY), "d_model": 16, "d_ff": 16, "num_layers": 1}
    | {"decoder_start_token_id": 0},
}


def score_pairs(directory, pairs):
    binding = create_binding(directory, "likelihood")
    requests = [Request("0" * 32, [("user", text), ("assistant", rest)]) for text, rest in pairs]
    return likelihood.LikelihoodScorer(binding).run_batch(binding, requests)


def compute_log_likelihood(model, context, continuation):
    context_ids, option_ids = (
        [VOCABULARY.index(word) for word in text.split()] for text in (context, continuation)
    )
    if model.config.is_encoder_decoder:
        output = model(torch.tensor([context_ids]), labels=torch.tensor([option_ids]))
        return -output.loss.item() * len(option_ids)
    logprobs = model(torch.tensor([context_ids + option_ids])).logits[0].log_softmax(-1)
    positions = enumerate(option_ids, len(context_ids) - 1)
    return sum(logprobs[position, token].item() for position, token in positions)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_log_likelihoods_equal_a_direct_computation(tmp_path, monkeypatch, architecture):
    torch.manual_seed(0)
    settings = ARCHITECTURES[architecture] | {"initializer_range": 0.5}
    config = transformers.AutoConfig.for_model(architecture, **settings)
    model_class = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    model = getattr(transformers, model_class).from_config(config).eval()
    save_checkpoint(tmp_path, model)
    monkeypatch.setattr(likelihood, "_MAX_BATCH_TOKENS", 30)  # two rows for the longer contexts
    expected = [compute_log_likelihood(model, *pair) for pair in PAIRS]
    responses = score_pairs(tmp_path, PAIRS)
    assert [float(response.text) for response in responses] == pytest.approx(expected, abs=1e-4)
    assert responses[0].input_tokens == 13


def test_shared_tokens_are_evaluated_once(tmp_path, monkeypatch):
    save_checkpoint(tmp_path, create_llama())
    shapes = []
    forward = transformers.LlamaModel.forward

    def record_shape(self, input_ids, **options):
        shapes.append(tuple(input_ids.shape))
        return forward(self, input_ids, **options)

    monkeypatch.setattr(transformers.LlamaModel, "forward", record_shape)
    contexts = f"{EXAMPLES} w9 w50", f"{EXAMPLES} w10 w50"
    score_pairs(tmp_path, [(text, option) for option in (" w1", " w2 w3") for text in contexts])
    assert shapes == [(1, 9), (2, 2), (1, 1), (2, 2)]


def test_only_an_option_beyond_the_context_length_fails(tmp_path):
    config = transformers.LlamaConfig(**SIZES, max_position_embeddings=8)
    save_checkpoint(tmp_path, transformers.LlamaForCausalLM(config))
    response, error = score_pairs(tmp_path, [(EXAMPLES, " w1"), (EXAMPLES, " w1 w2")])
    assert response.input_tokens == 9
    assert str(error) == "prompt too long: 9 tokens, and the limit is 8"


def test_masked_language_model_is_refused(tmp_path):
    save_checkpoint(tmp_path, transformers.BertForMaskedLM(transformers.BertConfig(**SIZES)))
    with pytest.raises(InputError, match="bert is a masked language model"):
        score_pairs(tmp_path, PAIRS)


def test_context_has_one_leading_special_token_and_no_trailing_one(tmp_path):
    model = create_llama()
    save_checkpoint(tmp_path, model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, bos_token="w198")
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "w198 $A <end>", special_tokens=[("w198", 199), ("<end>", 0)]
    )
    tokenizer.save_pretrained(tmp_path)
    responses = score_pairs(tmp_path, [("w1 w2", " w3 w4"), ("w198 w1 w2", " w3 w4")])
    expected = compute_log_likelihood(model, "w198 w1 w2", "w3 w4")
    assert [float(response.text) for response in responses] == pytest.approx([expected] * 2)
