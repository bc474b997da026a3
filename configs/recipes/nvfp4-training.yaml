# After NVIDIA's recipe for pretraining in NVFP4.
policy:
  - outputs: bf16
    # Square tiles, so that both passes see the same weights.
    weights: {format: e2m1, scale: {block: [16, 16], format: e4m3}}
    # These two meet only in the weight gradient, so only its operands are turned.
    activations: {format: nvfp4, hadamard: 16}
    gradients: {format: nvfp4, hadamard: 16, rounding: stochastic}
  - {layers: "*.scores", matmul: bf16, optional: true}
  - {layers: "*.mix", matmul: bf16, optional: true}
  - {layers: "*matmul[0-9]*", matmul: bf16, optional: true}   # their names under gf.simulate
  - {layers: "*head", matmul: bf16, optional: true}
  - {depth: [0, 0.01], matmul: bf16}                          # the first block
  - {depth: [0.75, 1], matmul: bf16, optional: true}          # the last quarter of the blocks
  - {time: [0.8, 1], matmul: bf16}                            # the late switch
