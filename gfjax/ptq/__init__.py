"""Post-training quantization: the passes that need data, for any model."""
