"""Total tokens a second for eight clients at once, against llama.cpp's server at the same bits."""

import json
import random
import socket
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from urllib.request import Request, urlopen

from harness import SHARDFIT, Figures, interleave, make_parser
from llama_cpp import ON_CPU, WIDTHS, add_arguments, cases, quantizing

CLIENTS, CONTEXT = 8, 512
PROMPT_TOKENS, NEW_TOKENS = 64, 64


@contextmanager
def serving(command: list[object]) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, words = f"http://127.0.0.1:{port}", [*map(str, command), "--port", str(port)]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not is_healthy(url):
                if server.poll() is not None:
                    raise SystemExit(f"{' '.join(words)} failed")
                time.sleep(0.1)
            yield url
        finally:
            server.terminate()


def is_healthy(url: str) -> bool:
    try:
        urlopen(url + "/health").close()
    except OSError:
        return False
    return True


def complete(url: str, new_tokens: int, seed: int, prompt_tokens: int = PROMPT_TOKENS) -> int:
    """Each prompt is new, so neither side finds it in a cache."""
    prompt = random.Random(seed).choices(range(100, 40_000), k=prompt_tokens)
    body = {"prompt": prompt, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
    headers = {"Content-Type": "application/json"}
    with urlopen(Request(url + "/v1/completions", json.dumps(body).encode(), headers)) as answer:
        return int(json.load(answer)["usage"]["completion_tokens"])


def measure(command: list[object], requests: int) -> Figures:
    with serving(command) as url, ThreadPoolExecutor(CLIENTS) as clients:
        complete(url, 4, -1 - requests)
        started = time.perf_counter()
        tokens = sum(clients.map(partial(complete, url, NEW_TOKENS), range(requests)))
        seconds = time.perf_counter() - started
    if tokens != requests * NEW_TOKENS:
        raise SystemExit(f"{command[0]} gave {tokens} tokens")
    return {"tokens/s": tokens / seconds}


def main() -> None:
    parser = make_parser(__doc__)
    add_arguments(parser, "llama-server and llama-quantize")
    arguments = parser.parse_args()
    for name, bits, folder, gguf in cases(arguments):
        requests = 2 * CLIENTS if name == "135m" else CLIENTS
        scheme, kind = WIDTHS[bits]
        ours = [SHARDFIT, "serve", folder, *ON_CPU, *quantizing(scheme), "--context", CONTEXT]
        theirs = [arguments.source / "build/bin/llama-server", "-m", gguf, "-c", CLIENTS * CONTEXT]
        theirs += ["-np", CLIENTS, "--cache-ram", 0]
        commands = {
            "shardfit": [*ours, "--batch", CLIENTS],
            "llama.cpp": [*theirs, "-fa", "off"],
            "llama.cpp, flash attention": [*theirs, "-fa", "on"],
        }
        rivals = {
            rival: partial(measure, [*command, "--threads", arguments.threads], requests)
            for rival, command in commands.items()
        }
        found, *peers = (one["tokens/s"] for one in interleave(rivals, arguments.rounds).values())
        print(f"{name} {scheme or kind}: {found / max(peers):.2f}x")


if __name__ == "__main__":
    main()
