# Each bundled recipe and each role, beside float32, on the built-in corpus.
data: {eval_tokens: 4096}
model: {layers: 4, width: 64, heads: 2, context: 32}
train: {steps: 200, batch: 12, lr: 1e-3, warmup: 30, telemetry_every: 0}
seeds: 3
arms:
  fp32: fp32
  # The recipes are files in configs/recipes: copy one, and name your copy here.
  fp16-amp: fp16-amp
  fp8-delayed: fp8-delayed
  fp8-blockwise: fp8-blockwise
  mxfp8-training: mxfp8-training
  nvfp4-training: nvfp4-training
  gf16-matmul: {matmul: gf16}
  gf16-compute: {compute: gf16}
  gf16-arithmetic: {compute: gf16, arithmetic: gf16}
  gf16-accumulator: {compute: gf16, accumulator: gf16}
  w4a16: w4a16
  w4a16-sym: w4a16-sym
  w8a8: w8a8
  kv8: kv8
  int4-cache: {cache: int4}
  int8-embeddings: {embeddings: {format: int8, scale: channel}}
  gf16-storage: {storage: gf16}
  bf16-storage: {storage: bf16}
  fp16-storage: {storage: fp16}
  bf16-stochastic: {storage: {format: bf16, rounding: stochastic}}
  bf16-kahan: {storage: {format: bf16, kahan: true}}
