task: regress
data: {path: prices.npz}
model: {layers: 1, width: 8, heads: 2}
train: {steps: 4, batch: 12, lr: 1e-3, telemetry_every: 0}
seeds: 1
arms: {fp32: fp32, summed: {accumulator: bf16}}
