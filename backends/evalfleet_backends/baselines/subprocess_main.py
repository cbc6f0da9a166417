"""The training subprocess.

Each line of stdin is `[method, hyperparameters, payload]`, and is answered by a line of stdout with
`[predictions, error message]`. Both are JSON.
"""

import json
import os
import queue
import sys
import threading
from typing import Any

lazy import numpy as np
lazy from sklearn.feature_extraction.text import TfidfVectorizer
lazy from sklearn.linear_model import LogisticRegression

from evalfleet_backends.errors import summarize_exception
from evalfleet_schemas.requests import TrainingPayload
lazy from evalfleet_backends.baselines import training


def train_tfidf(payload: TrainingPayload, hyperparameters: dict[str, Any]) -> Any:
    """Logistic regression on character 1- to 4-grams, which need no word segmentation."""
    vectorizer = TfidfVectorizer(analyzer="char", ngram_range=(1, 4), sublinear_tf=True)
    model = LogisticRegression(C=hyperparameters["c"], class_weight="balanced", max_iter=1000)
    model.fit(vectorizer.fit_transform(payload.texts), payload.labels)
    probabilities = np.zeros((len(payload.tests), payload.classes))
    probabilities[:, model.classes_] = model.predict_proba(vectorizer.transform(payload.tests))
    return probabilities


def train_and_predict(
    method: str, hyperparameters: dict[str, Any], payload: TrainingPayload
) -> list[list[float]]:
    """Return the class probabilities of each test text."""
    if len(set(payload.labels)) == 1:
        one_hot = [0.0] * payload.classes
        one_hot[payload.labels[0]] = 1.0
        return [one_hot] * len(payload.tests)
    if method == "tfidf":
        probabilities = train_tfidf(payload, hyperparameters)
    else:
        probabilities = training.train_network(method, hyperparameters, payload)
    return [[float(f"{p:.6g}") for p in row] for row in probabilities.tolist()]


def main() -> None:
    request_lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def read_requests() -> None:
        for line in sys.stdin.buffer:
            request_lines.put(line)
        os._exit(0)  # EOF means that the worker has exited, so abort any training

    threading.Thread(target=read_requests, daemon=True).start()
    response_stream = sys.stdout
    sys.stdout = sys.stderr  # keep the libraries' output out of the responses
    if sys.platform != "win32":
        os.nice(10)
    while True:
        method, hyperparameters, payload_json = json.loads(request_lines.get())
        try:
            payload = TrainingPayload.model_validate_json(payload_json)
            predictions = train_and_predict(method, hyperparameters, payload)
            response = json.dumps(predictions, separators=(",", ":"), allow_nan=False), ""
        except Exception as error:
            response = "", summarize_exception(error)
        print(json.dumps(response), file=response_stream, flush=True)


if __name__ == "__main__":
    main()
