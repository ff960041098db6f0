import pytest
import torch

import treadle
from tests.support import helpers


@pytest.mark.exhaustive
def test_several_runs_and_their_weights_reach_the_export(cli, finetune, tmp_path):
    runs = [
        finetune({"seed": seed, "output": str(tmp_path / f"seed={seed}"), "train.steps": 2}).output for seed in (0, 1)
    ]
    code, _, err = cli("export", *runs, "--weights", "0.7,0.3", "--out", tmp_path / "merged")
    assert code == 0, err
    expected = treadle.export_model(runs, "hf", tmp_path / "expected", weights=[0.7, 0.3])
    torch.testing.assert_close(helpers.weights(tmp_path / "merged"), helpers.weights(expected), rtol=0, atol=0)
