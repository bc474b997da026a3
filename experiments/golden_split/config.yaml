data:              # Tiny Shakespeare, from Andrej Karpathy's char-rnn
  url: https://raw.githubusercontent.com/karpathy/char-rnn/6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e/data/tinyshakespeare/input.txt
  sha256: 86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed
  eval_tokens: 4096
model: {layers: 2, width: 64, heads: 4, context: 32}
train: {steps: 200, batch: 12, lr: 2e-3, warmup: 20, eval_every: 200, telemetry_every: 0}
seeds: 3
margin: 0.02
arms:
  fp32: fp32
  compute e$em$m:
    for: &splits [
      {e: 2, m: 13}, {e: 3, m: 12}, {e: 4, m: 11}, {e: 5, m: 10}, {e: 6, m: 9}, {e: 7, m: 8},
      {e: 8, m: 7},
      {e: 2, m: 5}, {e: 3, m: 4}, {e: 4, m: 3}, {e: 5, m: 2}, {e: 6, m: 1}, {e: 7, m: 0},
    ]
    policy: {compute: {exp_bits: $e, man_bits: $m}}
  storage e$em$m:
    for: *splits
    policy: {storage: {exp_bits: $e, man_bits: $m}}
  accumulator e$em$m:   # tf32 operands favour no split, and their products are exact
    for: *splits
    policy: {matmul: tf32, accumulator: {exp_bits: $e, man_bits: $m}}
