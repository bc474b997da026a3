data:              # Tiny Shakespeare, from Andrej Karpathy's char-rnn
  url: https://raw.githubusercontent.com/karpathy/char-rnn/6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e/data/tinyshakespeare/input.txt
  sha256: 86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed
  eval_tokens: 4096
model: {layers: 2, width: 32, heads: 2, context: 16, init_std: 0.1}
train: {steps: 300, batch: 12, lr: 3e-3, eval_every: 300, telemetry_every: 0}
seeds: auto
max_seeds: 16
arms:   # the script adds one for each format, with its adder
  fp32: fp32
