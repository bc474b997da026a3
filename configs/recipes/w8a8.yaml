# INT8 linear layers: a scale for each output channel of a weight, and for each token of its input,
# found as the model runs. Attention's own matmuls, the embedding and the head are left alone.
#
# For SmoothQuant, add the rule {layers: blocks, smooth: 0.5}, and give calibration text.
policy:
  - weights: {format: int8, scale: channel}
    activations: {format: int8, scale: channel}
  - {layers: "*.scores", activations: fp32, optional: true}
  - {layers: "*.mix", activations: fp32, optional: true}
  - {layers: "*matmul[0-9]*", activations: fp32, optional: true}   # their names under gf.simulate
  - {layers: "*embed*", weights: fp32, activations: fp32, optional: true}   # where it is a tied head
  - {layers: "*head", weights: fp32, activations: fp32, optional: true}
