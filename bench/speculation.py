"""Each drafter against `--speculate off`, with SmolLM2-1.7B in memory."""

from functools import partial

from generation import EDITING, QUESTIONS, VARIED, rate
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
    tasks = {
        "varied": (VARIED, arguments.new_tokens, 1),
        "editing": (EDITING, arguments.new_tokens, 1),
        "short answers": (QUESTIONS, 8, 1),
        "batch of 8": (QUESTIONS, arguments.new_tokens, 8),
    }
    for task, (prompts, new_tokens, batch) in tasks.items():
        print(task, flush=True)
        run = partial(rate, smollm2("1.7B"), prompts, new_tokens, *common, batch=batch)
        rivals = {name: partial(run, *flags) for name, flags in drafters.items()}
        medians = interleave(rivals, arguments.rounds)
        for name, found in medians.items():
            print(f"{task}, {name}: {found['tokens/s'] / medians['off']['tokens/s']:.2f}x")


if __name__ == "__main__":
    main()
