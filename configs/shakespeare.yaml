# Character-level Tiny Shakespeare, from Andrej Karpathy's char-rnn, at the size of nanoGPT's
# CPU example. Without a network, pass data.path=FILE.
data:
  url: https://raw.githubusercontent.com/karpathy/char-rnn/6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e/data/tinyshakespeare/input.txt
  sha256: 86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed
  eval_tokens: 131072   # all of the held-out tenth
model: {layers: 4, width: 128, heads: 4, context: 64}
train: {steps: 2000, batch: 12, lr: 1e-3, checkpoint_every: 500}
seeds: 3
arms:              # the first is the baseline
  fp32: fp32
  gf16: gf16
  bf16: bf16
  fp16: fp16
  golden: golden   # four blocks reach only its fp16 and gf16; model.layers=5 adds bf16
  e5m2: e5m2
