task: classify
data: {path: digits.npz, val_fraction: 0.3}   # the script writes it, into runs/
model: {layers: 5, width: 32, heads: 2, patch: 2}
train: {steps: 400, batch: 32, lr: 2e-3, warmup: 20, eval_every: 400, telemetry_every: 0}
seeds: 5
margin: 0.02
arms:
  fp32: fp32
  $role $format:
    for: {role: [compute, storage], format: [fp16, gf16, bf16]}
    policy: {$role: $format}
  golden: golden
  reverse: ../golden_schedule/reverse.yaml
  compute e${e}m$m:
    for: [{e: 3, m: 4}, {e: 4, m: 3}, {e: 5, m: 2}, {e: 6, m: 1}]
    policy: {compute: {exp_bits: $e, man_bits: $m}}
