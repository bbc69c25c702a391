"""What all of a pipeline's layers use: the Plan, batches, files, caches, and ONNX Runtime."""
