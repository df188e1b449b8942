"""The speed of vLLM's CPU back end, which has a Python environment of its own."""

import json
import os
import signal
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from harness import SHARDFIT, WORK, Figures, Load, output_of

# vLLM's fastest scheme at each width.
SCHEMES = {8: "W8A8", 4: "W4A16"}


def checkpoint(name: str, folder: Path, bits: int) -> Path:
    if bits not in SCHEMES:
        return folder
    output = WORK / f"{name}-{SCHEMES[bits]}"
    if not output.exists():
        # `compress` refuses W8A8 experts, because transformers cannot run them.
        flags = ["--scheme", SCHEMES[bits], "--force", "--output", output]
        output_of(SHARDFIT, "compress", folder, *flags)
    return output


@contextmanager
def loaded(
    python: Path, folder: Path, context: int, threads: int
) -> Iterator[Callable[[Load], Figures]]:
    """vLLM starts slowly, so one process serves all rounds. It is stopped between its turns."""
    cores = sorted(os.sched_getaffinity(0))[:threads]
    environment = os.environ | {
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, cores)),
    }
    command = [str(python), str(Path(__file__).with_name("vllm_worker.py")), str(folder)]
    log = WORK / "vllm.log"
    with (
        log.open("w") as errors,
        subprocess.Popen(
            [*command, str(context)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            env=environment,
            text=True,
            start_new_session=True,
        ) as worker,
    ):

        def measure(load: Load) -> Figures:
            assert worker.stdin and worker.stdout
            os.killpg(worker.pid, signal.SIGCONT)
            print(json.dumps(asdict(load)), file=worker.stdin, flush=True)
            if not (answer := worker.stdout.readline()):
                raise SystemExit(f"vLLM failed: see {log}")
            os.killpg(worker.pid, signal.SIGSTOP)
            figures: Figures = json.loads(answer)
            return figures

        try:
            measure(Load(prompt_tokens=64, new_tokens=4))
            yield measure
        finally:
            os.killpg(worker.pid, signal.SIGKILL)
