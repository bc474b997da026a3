# Six formats on the built-in corpus, small enough for a laptop's CPU.
data: {eval_tokens: 2048}
# So narrow a model needs larger initial weights than the default, or its training is chaotic.
model: {layers: 5, width: 32, heads: 4, context: 16, init_std: 0.1}
# With train.telemetry_every=300 the report also has range plots.
train: {steps: 300, batch: 12, lr: 0.004, telemetry_every: 0}
seeds: auto        # each arm gets seeds until it has its verdict
margin: 0.02       # a difference in the loss that does not matter, in nats
# A 16-bit arm does everything in its format: it computes in it, and stores the weights and Adam's
# state in it. For float32 master weights, as in mixed-precision training, pass arms.fp16=fp16.
arms:              # the first is the baseline
  fp32: fp32
  gf16: {compute: gf16, storage: gf16}
  bf16: {compute: bf16, storage: bf16}
  fp16: {compute: fp16, storage: fp16}
  golden:          # fp16, then gf16, then bf16, by depth
    - {depth: [0, 0.2], compute: fp16, storage: fp16, optional: true}
    - {depth: [0.2, 0.8], compute: gf16, storage: gf16, optional: true}
    - {depth: [0.8, 1], compute: bf16, storage: bf16, optional: true}
  e5m2: e5m2       # 8 bits with no scaling, for computing alone
