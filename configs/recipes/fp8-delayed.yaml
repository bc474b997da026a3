# Transformer Engine's default: e4m3 forward and e5m2 gradients, each tensor scaled by its largest
# magnitude over the last 1024 steps. Attention's own matmuls and the head stay bfloat16.
policy:
  - outputs: bf16
    matmul: {format: e4m3, scale: delayed}
    gradients: {format: e5m2, scale: delayed}
  - {layers: "*.scores", matmul: bf16, optional: true}
  - {layers: "*.mix", matmul: bf16, optional: true}
  - {layers: "*head", matmul: bf16, optional: true}
