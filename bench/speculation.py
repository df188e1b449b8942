"""Each drafter against `--speculate off`, with SmolLM2-1.7B in memory."""

from functools import partial

from generation import EDITING, QUESTIONS, VARIED, rate
from harness import interleave, make_parser, smollm2

# The prompts and the batch size of each task.
TASKS = {
    "varied": (VARIED, 1),
    "editing": (EDITING, 1),
    "short": (QUESTIONS, 1),
    "batch": (QUESTIONS, 8),
}
SHORT_TOKENS = 8


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--new-tokens", type=int, default=96)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    arguments = parser.parse_args()
    common = ["--devices", "cpu", "--threads", arguments.threads]
    drafters: dict[str, list[object]] = {
        "off": ["--speculate", "off"],
        "auto": [],
        "135M drafts": ["--draft-model", smollm2()],
    }
    for task in arguments.tasks:
        prompts, batch = TASKS[task]
        new_tokens = SHORT_TOKENS if task == "short" else arguments.new_tokens
        print(task, flush=True)
        run = partial(rate, smollm2("1.7B"), prompts, new_tokens, *common, batch=batch)
        rivals = {name: partial(run, *flags) for name, flags in drafters.items()}
        medians = interleave(rivals, arguments.rounds)
        for name, found in medians.items():
            print(f"{task}, {name}: {found['tokens/s'] / medians['off']['tokens/s']:.2f}x")


if __name__ == "__main__":
    main()
