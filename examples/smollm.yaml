# `make chat` builds the model, as does: python examples/smollm.py examples/smollm2-135m
name: smollm
model: smollm2-135m/model.onnx
generate: {}                    # finds the cache, the tokenizer and the chat template
stages:
  - {name: front, device: cpu}  # no `until`, so the cut is measured
  - {name: back, device: cpu}
