"""How long a short request waits for its first token, behind the prefill of a long prompt."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

from harness import SHARDFIT, Figures, interleave, make_parser, smollm2
from serve import complete, serving

LONG_TOKENS, SHORT_TOKENS = 4000, 16
SEEDS = count()


def seconds_for(url: str, prompt_tokens: int) -> float:
    began = time.perf_counter()
    complete(url, 1, next(SEEDS), prompt_tokens)
    return time.perf_counter() - began


def measure(url: str, arrival: float) -> Figures:
    """The short request arrives when that share of the long prefill's time has passed."""
    alone = seconds_for(url, LONG_TOKENS)
    with ThreadPoolExecutor(1) as client:
        client.submit(seconds_for, url, LONG_TOKENS)
        time.sleep(arrival * alone)
        return {"prefill, s": alone, "share waited": seconds_for(url, SHORT_TOKENS) / alone}


def main() -> None:
    parser = make_parser(__doc__)
    arguments = parser.parse_args()
    flags = ["--devices", "cpu", "--threads", arguments.threads]
    with serving([SHARDFIT, "serve", smollm2(), *flags]) as url:
        arrivals = {f"at {share:.0%}": partial(measure, url, share) for share in (0.02, 0.4, 0.7)}
        interleave(arrivals, arguments.rounds)


if __name__ == "__main__":
    main()
