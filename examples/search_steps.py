"""The Python stages of search.yaml. Both of its models have MiniLM's vocabulary."""

import numpy as np
import steps

from stageline.pipeline import InputError

Arrays = dict[str, np.ndarray]


def tokenize(query: np.ndarray, documents: np.ndarray) -> Arrays:
    """The query is the first row."""
    if not len(documents):
        raise InputError("there are no `documents` to search")
    return steps.tokenize(np.append(query, documents))


def shortlist(
    last_hidden_state: np.ndarray, input_ids: np.ndarray, attention_mask: np.ndarray, keep: int
) -> Arrays:
    """The documents that are nearest to the query, each in one row with it."""
    vectors = steps.pool(last_hidden_state, attention_mask)["embedding"]
    similarity = vectors[1:] @ vectors[0]
    nearest = np.argsort(-similarity)[:keep]
    query, *documents = (ids[:n] for ids, n in zip(input_ids, attention_mask.sum(1), strict=True))
    pairs = [np.append(query, documents[i][1:]) for i in nearest]  # one start token serves both
    ids = np.array([np.pad(each, (0, max(map(len, pairs)) - len(each))) for each in pairs])
    mask = (ids != 0).astype(np.int64)
    types = mask * (np.arange(ids.shape[1]) >= len(query))
    found = {"similarity": similarity, "nearest": nearest}
    return found | {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}


def rank(logits: np.ndarray, nearest: np.ndarray, documents: np.ndarray, top: int = 3) -> Arrays:
    order = np.argsort(-logits[:, 0])[: max(0, top)]
    return {"best": documents[nearest[order]], "scores": logits[order, 0]}
