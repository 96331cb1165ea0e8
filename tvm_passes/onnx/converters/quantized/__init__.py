"""The operator form of a quantized model: each node dequantizes, computes and quantizes."""
