# vad.py fetches the model.
name: vad
model: silero_vad.onnx
state:
  tensors: {state: stateN}      # each request's `stateN` is the next one's `state`
shapes: {input: [1, 576]}
sample: {sr: 16000}
stages:
  - {name: encoder, until: /model/encoder/encoder.3/activation/Relu}
  - {name: decoder}             # the recurrent part, which keeps the state
