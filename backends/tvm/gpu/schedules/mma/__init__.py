"""Products of floats by constant weights on NVIDIA's tensor cores, at fixed sizes.

Each thread reads its share of the left operand straight into the registers that tensor cores take, through the sketch's
fused nodes. So one schedule serves any window, groups, and whatever is computed before or after the product.

float32 gets there as three bfloat16 parts, which add up to it exactly. Of the nine products of parts, the six that
reach float32's last digit are summed over 32 steps at a time. Tensor cores round their sums towards zero, so those
partial sums are then added up outside them.
"""
