"""What all of a pipeline's layers use: the Plan, its signature, files, and ONNX Runtime."""
