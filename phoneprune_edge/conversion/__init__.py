"""From a checkpoint to ONNX graphs that are checked against the torch model."""
