"""Quantizes to 4 bits, and measures what that costs: python quantize.py MODEL OUTPUT"""

import sys

import shardfit

name, output = sys.argv[1:]
report = shardfit.compress(name, output=output, scheme="W4A16", group_size=64)
rows = [{"prompt": "Why is the sky blue?", "completion": "Air scatters blue light the most."}]
result = shardfit.evaluate(report.path, rows, baseline=name)
print(f"{report.bytes / 2**20:.0f} MiB, with a KL divergence of {result.kl_divergence:.3f}")
