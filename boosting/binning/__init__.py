"""Quantization of feature matrices into bins."""
