"""The compressed-tensors layout of quantized weights, which transformers and vLLM load."""
