"""Each drafter against `--speculate off`, with SmolLM2-1.7B in memory."""

from functools import partial

from generation import EDITING, VARIED, rate
from harness import interleave, make_parser, smollm2


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--new-tokens", type=int, default=96)
    arguments = parser.parse_args()
    common = ["--devices", "cpu", "--threads", arguments.threads]
    drafters: dict[str, list[object]] = {
        "off": ["--speculate", "off"],
        "auto": [],
        "135M drafts": ["--draft-model", smollm2()],
    }
    for task, prompts in (("varied", VARIED), ("editing", EDITING)):
        print(task, flush=True)
        run = partial(rate, smollm2("1.7B"), prompts, arguments.new_tokens, *common)
        rivals = {name: partial(run, *flags) for name, flags in drafters.items()}
        medians = interleave(rivals, arguments.rounds)
        for name, found in medians.items():
            print(f"{task}, {name}: {found['tokens/s'] / medians['off']['tokens/s']:.2f}x")


if __name__ == "__main__":
    main()
