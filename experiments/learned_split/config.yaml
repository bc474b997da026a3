data:              # Tiny Shakespeare, from Andrej Karpathy's char-rnn
  url: https://raw.githubusercontent.com/karpathy/char-rnn/6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e/data/tinyshakespeare/input.txt
  sha256: 86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed
  eval_tokens: 4096
model: {layers: 2, width: 64, heads: 4, context: 32}
train: {steps: 200, batch: 12, lr: 2e-3, warmup: 20, eval_every: 200, telemetry_every: 0}
seeds: auto
margin: 0.02
arms:
  fp32: fp32
  learned $bits:
    for: {bits: [8, 12, 16]}
    policy: {weights: {learned: $bits}, activations: {learned: $bits}}
