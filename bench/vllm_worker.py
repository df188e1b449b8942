"""Times vLLM. It runs in vLLM's own environment, and answers one load for each line of input."""

import json
import os
import random
import sys
import time
from typing import Any


def measure(engine: Any, prompt_tokens: int, new_tokens: int, batch: int) -> tuple[float, float]:
    """Returns the tokens per second of prefill and of decode."""
    from vllm import SamplingParams

    # Prefill gives the first new token.
    options = SamplingParams(
        temperature=0, max_tokens=new_tokens + 1, ignore_eos=True, detokenize=False
    )
    for row in range(batch):
        prompt = {"prompt_token_ids": random.choices(range(100, 4000), k=prompt_tokens)}
        engine.add_request(str(row), prompt, options)
    started = time.perf_counter()
    lengths: dict[str, int] = {}
    while len(lengths) < batch:
        lengths |= {out.request_id: len(out.outputs[0].token_ids) for out in engine.step()}
    prefilled = time.perf_counter()
    while engine.has_unfinished_requests():
        engine.step()
    decoded = batch * (new_tokens + 1) - sum(lengths.values())
    decode_seconds = time.perf_counter() - prefilled
    return batch * prompt_tokens / (prefilled - started), decoded / decode_seconds


def main() -> None:
    # vLLM logs to standard output, so the answers get a copy of it and the logs go elsewhere.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    from vllm import LLM

    engine = LLM(
        sys.argv[1],
        skip_tokenizer_init=True,
        enforce_eager=True,
        enable_prefix_caching=False,
        max_model_len=int(sys.argv[2]),
        max_num_batched_tokens=8192,
        max_num_seqs=32,
    ).llm_engine
    measure(engine, 64, 4, 2)
    for line in sys.stdin:
        load = json.loads(line)
        sizes = load["prompt_tokens"], load["new_tokens"], load["batch"]
        prefill, decode = measure(engine, *sizes)
        if not load["after_prompt"]:
            decode = measure(engine, 1, *sizes[1:])[1]
        print(json.dumps({"prefill": prefill, "decode": decode}), file=answers, flush=True)


if __name__ == "__main__":
    main()
