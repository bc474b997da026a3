# Weights in 4 bits from -8 to 7, with a scale for each 128 and no zero point. This is the symmetric
# kind that most GPTQ checkpoints have, and compressed-tensors' W4A16. `w4a16` is the asymmetric one.
# Activations are bfloat16. The embedding and the head are left alone.
#
# This rounds to nearest. For GPTQ, copy the file and add `rounding: gptq` to the weights' format.
# Such checkpoints store 16-bit scales; these are float32, which costs 1/8 of a bit more.
policy:
  - weights: {format: int4_full, scale: {block: 128}}
    activations: bf16
  - {layers: "*.scores", activations: fp32, optional: true}
  - {layers: "*.mix", activations: fp32, optional: true}
  - {layers: "*matmul[0-9]*", activations: fp32, optional: true}   # their names under gf.simulate
  - {layers: "*embed*", weights: fp32, activations: fp32, optional: true}   # where it is a tied head
  - {layers: "*head", weights: fp32, activations: fp32, optional: true}
