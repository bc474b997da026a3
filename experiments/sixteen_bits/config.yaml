data:              # Tiny Shakespeare, from Andrej Karpathy's char-rnn
  url: https://raw.githubusercontent.com/karpathy/char-rnn/6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e/data/tinyshakespeare/input.txt
  sha256: 86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed
  eval_tokens: 4096
model: {layers: 4, width: 64, heads: 4, context: 32}
train: {steps: 500, batch: 12, lr: 1e-3, warmup: 25, eval_every: 500, telemetry_every: 0}
seeds: 5
margin: 0.02
arms:
  fp32: fp32
  $role $format:
    for: {role: [compute, storage], format: [fp16, gf16, bf16]}
    policy: {$role: $format}
  both $format:
    for: {format: [fp16, gf16, bf16]}
    policy: {compute: $format, storage: $format}
