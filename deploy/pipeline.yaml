# A pipeline for a long-running server. Compose mounts it; for systemd, copy it to /etc/stageline.
name: embeddings
model: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
shapes: {input_ids: [1, 128]}
devices: [cpu, cpu]
shutdown:
  drain_timeout: 30s
  idle_timeout: 10m
  on_idle: park
server:
  listen: 127.0.0.1:50051
  metrics: 127.0.0.1:9464
  allow_stop: false
