"""Fine-tuning on several ranks whose rows hold different numbers of sequences."""

import pytest
from launchers import mpirun
from program import run_rows, write_rows
from tiny import some_tokens
from training import TEN_STEPS, check_steps

# In the three steps, the extra sequences are on rank 0, on rank 1, and on neither.
PACKED = [(5, 7, 4), (9,), (6,), (8, 3), (4, 5), (7, 6)]


@pytest.mark.parametrize("flags", [[], ["--full"]], ids=["replicated", "sharded"])
def test_packed_rows_train_on_two_ranks_as_on_one(flags, llama, tmp_path):
    rows = [
        {"input_ids": some_tokens(sum(lengths), seed), "seq_lengths": lengths}
        for seed, lengths in enumerate(PACKED)
    ]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    ask = ("finetune", llama, "--dataset", data, *flags, *TEN_STEPS, "--steps", 3)
    alone = run_rows(*ask, "--output", tmp_path / "alone", "--grad-accum", 2)
    shared = run_rows(*ask, "--output", tmp_path / "shared", launcher=mpirun(2))
    keys = ("step", "tokens", "loss", "grad_norm")
    check_steps(shared, [{key: row[key] for key in keys} for row in alone])
