"""The Hugging Face backend, with small real models."""

import shutil
from pathlib import Path

import pytest

from evalfleet_backends.http.credentials import ProviderSettings
from evalfleet_backends.registry import resolve_target
from evalfleet_schemas.requests import ModelBinding, Request
from tests.support.project import make_headlines

SEQ2SEQ, CAUSAL = "google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLE = Path(__file__).parents[3] / "examples/headlines/experiment.yaml"
QUESTIONS = ["What colour is grass?", "Name the capital of France, please.", "Is ice cold?"]


def generate_unbatched(name, prompts, max_tokens):
    """Yield the reference replies of transformers, without batching or padding."""
    import torch
    import transformers

    model_class = (
        transformers.AutoModelForSeq2SeqLM if name == SEQ2SEQ else transformers.AutoModelForCausalLM
    )
    model = model_class.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for prompt in prompts:
        if name == CAUSAL:
            turns = [{"role": "user", "content": prompt}]
            prompt = tokenizer.apply_chat_template(
                turns, add_generation_prompt=True, tokenize=False
            )
        encoded = tokenizer(prompt, return_tensors="pt")
        (output,) = model.generate(**encoded, max_new_tokens=max_tokens, do_sample=False)
        prompt_length = encoded["input_ids"].shape[1] if name == CAUSAL else 0
        yield tokenizer.decode(output[prompt_length:], skip_special_tokens=True)


@pytest.mark.parametrize("name", [SEQ2SEQ, CAUSAL])
def test_batched_replies_equal_unbatched_replies(project, name):
    project.write_data([(question, "news") for question in [*QUESTIONS, "word " * 9000]])
    model = {"id": f"local/{name}", "params": {"max_tokens": 6, "temperature": 0}}
    project.write_experiment(model=model, prompts={"p": "{{ input }}"})
    assert "prompt too long" in project.run_experiment(status=3).stdout
    assert project.read_answers()["reply"].to_list() == [
        *generate_unbatched(name, QUESTIONS, 6),
        None,
    ]
    assert len(project.read_manifest()["models"]["small"]["revision"]) == 40


@pytest.mark.parametrize(("name", "stop"), [(SEQ2SEQ, "\n"), (SEQ2SEQ, "e"), (CAUSAL, " is")])
def test_reply_ends_before_stop_sequence_that_is_no_token(name, stop):
    from evalfleet_backends.huggingface.generation import TextGenerator

    target = resolve_target(f"local/{name}", ProviderSettings({}), Path())
    full_binding = ModelBinding(target=target, params={"max_tokens": 12, "temperature": 0})
    stop_binding = ModelBinding(target=target, params=full_binding.params | {"stop": stop})
    generator, requests = (
        TextGenerator(full_binding),
        [Request("0" * 32, [("user", q)]) for q in QUESTIONS],
    )
    full_responses, stopped_responses = (
        generator.run_batch(binding, requests) for binding in (full_binding, stop_binding)
    )
    assert [response.text for response in stopped_responses] == [
        response.text.partition(stop)[0] for response in full_responses
    ]
    assert name == SEQ2SEQ or stopped_responses[0].output_tokens < full_responses[0].output_tokens


def test_the_readme_example_runs_on_a_fleet(project, redis_server):
    project.start_worker(redis_server.url)
    options = ["--model", f"local/{SEQ2SEQ}", "--limit", 2, "--redis", redis_server.url]
    project.run_cli("run", EXAMPLE, *options)
    assert project.read_answers("runs/headlines")["reply"].str.len_chars().min() > 0


def test_local_run_prints_scores_without_leak_warning(project):
    result = project.start_cli(
        "run", EXAMPLE, "--model", f"local/{SEQ2SEQ}", "--limit", 2, "--only", "shots=0"
    ).wait_for_result()
    assert result.exit_code == 0 and "accuracy" in result.stdout
    assert "leaked" not in result.stderr


def test_model_directory_is_identified_by_hash_and_runs_no_code(project):
    from evalfleet_backends.huggingface.weights import resolve_revision

    config = '{"model_type": "novel", "auto_map": {"AutoConfig": "novel.Config"}}'
    project.write_file("a/config.json", config)
    project.write_file("a/novel.py", "open('ran', 'w')")
    shutil.copytree(project.directory / "a", project.directory / "b")
    assert (
        resolve_revision("a", project.directory)[1] == resolve_revision("b", project.directory)[1]
    )
    project.write_file("b/model.safetensors", "other")
    assert (
        resolve_revision("a", project.directory)[1] != resolve_revision("b", project.directory)[1]
    )

    project.write_data(make_headlines(2))
    project.write_experiment(model={"id": "local/a"})
    assert "does not load" in project.run_experiment(status=3).stdout
    assert not (project.directory / "ran").exists()


def test_prefix_reuse_preserves_replies_and_logprobs():
    from evalfleet_backends.huggingface.generation import TextGenerator

    target = resolve_target(f"local/{CAUSAL}", ProviderSettings({}), Path())
    binding = ModelBinding(
        target=target, params={"max_tokens": 6, "logprobs": True, "top_logprobs": 2}
    )
    generator = TextGenerator(binding)
    requests = [
        Request("0" * 32, [("user", "Answer in a few words. " * 10 + q)]) for q in QUESTIONS
    ]
    assert generator.reuses_prefix
    for request, batched in zip(requests, generator.run_batch(binding, requests), strict=True):
        (unbatched,) = generator.run_batch(binding, [request])
        assert batched.text == unbatched.text
        assert "".join(token["token"] for token in batched.logprobs).startswith(batched.text)
        assert batched.logprobs[0]["logprob"] == pytest.approx(
            unbatched.logprobs[0]["logprob"], abs=1e-3
        )
