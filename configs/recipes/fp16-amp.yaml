# Mixed precision: float16 in both passes, float32 for stored weights and for sums, and a dynamic
# loss scale that keeps small gradients from underflowing.
policy: fp16
train: {loss_scale: dynamic}
