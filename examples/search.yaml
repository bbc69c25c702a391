# A query and any number of documents in, the best few out. search.py builds the reranker.
name: search
sample:
  query: How do I reset my password?
  documents: [Follow the link on the login page., Showers are forecast., Try a risotto for dinner.]
  top: 3                                  # a request may leave it out
stages:
  - {name: tokenize, python: search_steps.py:tokenize}
  - name: embed
    model: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
    batching: &padded                     # texts of different requests share a run
      max_size: 16
      pad: {input_ids: 0, attention_mask: 0, token_type_ids: 0}
  - {name: shortlist, python: search_steps.py:shortlist, params: {keep: 8}}
  - {name: rerank, model: reranker.onnx, batching: *padded}
  - {name: rank, python: search_steps.py:rank}
outputs: {best: rank.best, scores: rank.scores, similarity: shortlist.similarity}
