"""Answers a question within 128 MiB: python generate.py MODEL QUESTION"""

import sys

import shardfit

name, question = sys.argv[1:]
with shardfit.load(name, max_memory={"cpu": "128MiB"}, context=256) as model:
    for text in model.stream(question, max_new_tokens=32):
        print(text, end="", flush=True)
print()
