"""Saliency, unstructured and structured pruning, quantization and distillation."""
