"""The Python stages around MiniLM: text in, one vector for each sentence out."""

import numpy as np
from tokenizers import Padding, Tokenizer
from vocabulary import TOKENIZER

_tokenizer = Tokenizer.from_file(str(TOKENIZER)).compile()


def tokenize(text: np.ndarray) -> dict[str, np.ndarray]:
    """Pads to the longest sentence in the batch."""
    encoded = _tokenizer.encode_batch(list(text), padding=Padding())
    return {
        "input_ids": np.array([each.ids for each in encoded]),
        "attention_mask": np.array([each.attention_mask for each in encoded]),
        "token_type_ids": np.array([each.type_ids for each in encoded]),
    }


def pool(last_hidden_state: np.ndarray, attention_mask: np.ndarray) -> dict[str, np.ndarray]:
    """The mean of a sentence's tokens, without the padding, scaled to length 1."""
    total = last_hidden_state.sum(axis=1, where=attention_mask[..., None] == 1)
    return {"embedding": total / np.linalg.norm(total, axis=1, keepdims=True)}
