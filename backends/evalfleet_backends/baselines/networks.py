"""Small text classifiers whose word vectors are learned from the training rows alone.

Each takes token ids, with 0 for padding, and returns a logit for each class.
"""

from typing import Any

import torch
from torch import nn

_DROPOUT = 0.5


class TextClassifier(nn.Module):
    def __init__(
        self, vocabulary_size: int, width: int, feature_count: int, class_count: int
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, width)
        nn.init.uniform_(self.embedding.weight, -0.1, 0.1)
        self.head = nn.Sequential(nn.Dropout(_DROPOUT), nn.Linear(feature_count, class_count))

    def forward(self, tokens: Any) -> Any:
        mask = (tokens > 0).unsqueeze(2)
        return self.head(self.extract_features(self.embedding(tokens) * mask, mask))

    def extract_features(self, vectors: Any, mask: Any) -> Any:
        """Pool `vectors` of shape (texts, positions, width) to (texts, features)."""
        raise NotImplementedError


class FastText(TextClassifier):
    """The mean of the vectors of words and word pairs (Joulin et al., 2016)."""

    def __init__(self, vocabulary_size: int, width: int, class_count: int) -> None:
        super().__init__(vocabulary_size, width, width, class_count)

    def extract_features(self, vectors: Any, mask: Any) -> Any:
        return vectors.sum(1) / mask.sum(1)


class TextCNN(TextClassifier):
    """Convolutions over three, four and five words, max-pooled (Kim, 2014)."""

    def __init__(self, vocabulary_size: int, width: int, class_count: int) -> None:
        super().__init__(vocabulary_size, width, 3 * width, class_count)
        self.convolutions = nn.ModuleList(
            nn.Conv1d(width, width, n, padding=n - 1) for n in (3, 4, 5)
        )

    def extract_features(self, vectors: Any, mask: Any) -> Any:
        pooled = []
        for convolution in self.convolutions:
            (kernel_size,) = convolution.kernel_size
            overlaps_text = nn.functional.pad(mask.mT, (kernel_size - 1, 0), value=True)
            pooled.append((convolution(vectors.mT).relu() * overlaps_text).amax(2))
        return torch.cat(pooled, 1)


class BiLSTM(TextClassifier):
    """A bidirectional LSTM with attention pooling."""

    def __init__(self, vocabulary_size: int, width: int, class_count: int) -> None:
        super().__init__(vocabulary_size, width, 2 * width, class_count)
        self.forward_lstm = nn.LSTM(width, width, batch_first=True)
        self.backward_lstm = nn.LSTM(width, width, batch_first=True)
        self.attention = nn.Sequential(nn.Linear(2 * width, width), nn.Tanh(), nn.Linear(width, 1))

    def extract_features(self, vectors: Any, mask: Any) -> Any:
        # Each text is reversed within its own length, so that padding comes last both ways.
        positions = torch.arange(mask.shape[1], device=mask.device).view(1, -1, 1)
        reversed_index = (mask.sum(1, keepdim=True) - 1 - positions).clamp(min=0).expand_as(vectors)
        backward_states = self.backward_lstm(vectors.gather(1, reversed_index))[0].gather(
            1, reversed_index
        )
        states = torch.cat([self.forward_lstm(vectors)[0], backward_states], 2)
        return (self.attention(states).masked_fill(~mask, -torch.inf).softmax(1) * states).sum(1)


class GatedCNN(TextClassifier):
    """Two residual layers of gated convolutions (Dauphin et al., 2017), max-pooled."""

    def __init__(self, vocabulary_size: int, width: int, class_count: int) -> None:
        super().__init__(vocabulary_size, width, width, class_count)
        self.layers = nn.ModuleList(nn.Conv1d(width, 2 * width, 3, padding=1) for _ in range(2))

    def extract_features(self, vectors: Any, mask: Any) -> Any:
        for layer in self.layers:
            vectors = (vectors + nn.functional.glu(layer(vectors.mT).mT)) * mask
        return vectors.masked_fill(~mask, -torch.inf).amax(1)


NETWORKS = {"fasttext": FastText, "textcnn": TextCNN, "bilstm": BiLSTM, "gated_cnn": GatedCNN}
