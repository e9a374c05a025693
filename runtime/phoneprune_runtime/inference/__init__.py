"""ONNX Runtime sessions, the KV cache, and the processor that they run on."""
