# Weights in 4 bits, with a scale and a zero point for each 128. This is the asymmetric kind, which AWQ
# checkpoints have. `w4a16-sym` is the symmetric one, which most GPTQ checkpoints have.
# Activations are bfloat16. The embedding and the head are left alone.
#
# This rounds to nearest. For GPTQ, copy the file and add `rounding: gptq` to the weights' format.
# Such checkpoints store 16-bit scales; these are float32, which costs 1/8 of a bit more.
policy:
  - weights: {format: uint4, scale: {block: 128}}
    activations: bf16
  - {layers: "*.scores", activations: fp32, optional: true}
  - {layers: "*.mix", activations: fp32, optional: true}
  - {layers: "*matmul[0-9]*", activations: fp32, optional: true}   # their names under gf.simulate
  - {layers: "*embed*", weights: fp32, activations: fp32, optional: true}   # where it is a tied head
  - {layers: "*head", weights: fp32, activations: fp32, optional: true}
