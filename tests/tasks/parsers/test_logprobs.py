import json
import math

import pytest

from evalfleet_tasks.parsers.logprobs import LabelProbabilities


def test_probabilities_are_read_at_the_first_distinguishing_token():
    def create_token(token, **alternatives):
        top = [{"token": f" {text}", "logprob": math.log(p)} for text, p in alternatives.items()]
        return {"token": f" {token}", "logprob": top[0]["logprob"], "top_logprobs": top}

    probabilities = LabelProbabilities({"up": ["very good"], "down": ["very bad"]})
    tokens = json.dumps(
        [
            create_token("So", So=1),
            create_token("very", very=0.9),
            create_token("bad", bad=0.6, good=0.2, odd=0.2),
        ]
    )
    assert probabilities(tokens, "down") == pytest.approx([0.25, 0.75])
    assert probabilities(tokens, "up") is None
    reply_tokens = [
        create_token("a", a=0.9, the=0.1),
        create_token("Answer:", x=1),
        create_token("abusive", abusive=0.6, safe=0.4),
    ]
    moderation = LabelProbabilities({"abusive": ["abusive"], "safe": ["safe"]})
    assert moderation(json.dumps(reply_tokens), "abusive") == pytest.approx([0.6, 0.4])
    reasoned = [create_token("[THINK]safe[/THINK]", x=1), reply_tokens[-1]]
    assert moderation(json.dumps(reasoned), None) == pytest.approx([0.6, 0.4])
