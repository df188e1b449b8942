"""Seconds from the start of a process to the first token of SmolLM2-135M, against transformers.

The model is cached and named by its hub id. Both sides ask the hub for its newest revision, unless
HF_HUB_OFFLINE=1 is set. Each side runs twice in a row: a virtual machine that hands idle memory
back to its host makes the first run wait for that memory.
"""

import subprocess
import sys
import time

from harness import SHARDFIT, SMOLLM2, Figures, interleave, make_parser, smollm2

QUESTION = "Why is the sky blue?"


def answer_with_transformers(threads: int) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(threads)
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2)
    chat = [{"role": "user", "content": QUESTION}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    print(tokenizer.decode(model.generate(**inputs, max_new_tokens=1)[0, -1]), flush=True)


def until_output(*command: object) -> float:
    words = [str(part) for part in command]
    began = time.perf_counter()
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        if process.stdout is None or not process.stdout.read(1):
            raise SystemExit(f"{words[0]} printed nothing")
        seconds = time.perf_counter() - began
        process.stdout.read()
    return seconds


def twice(*command: object) -> Figures:
    return {"first run": until_output(*command), "second run": until_output(*command)}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--peer", action="store_true", help="run only transformers")
    arguments = parser.parse_args()
    if arguments.peer:
        answer_with_transformers(arguments.threads)
        return

    smollm2()
    threads = ["--threads", arguments.threads]
    ask = ["generate", SMOLLM2, "--prompt", QUESTION, "--max-new-tokens", 1]
    rivals = {
        "shardfit": lambda: twice(SHARDFIT, *ask, *threads, "--devices", "cpu"),
        "transformers": lambda: twice(sys.executable, __file__, "--peer", *threads),
    }
    found, peer = interleave(rivals, arguments.rounds).values()
    for run, seconds in found.items():
        print(f"{run}: 1/{peer[run] / seconds:.0f} of the time")


if __name__ == "__main__":
    main()
