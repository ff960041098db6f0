import json

import pytest

import treadle
from tests.support import helpers


@pytest.fixture
def episodes(caller, tmp_path):
    """Plays episodes through `predict`, and returns every sample's record with its scores."""

    def play(overrides=(), rows=None, samples=12, **options):
        data = helpers.write_jsonl(tmp_path / "rows.jsonl", rows or [{"prompt": "Go.", "target": 2}])
        options = {"max_tokens": 6, "max_turns": 3, "samples": samples, "overwrite": True} | options
        out = treadle.predict(caller, data, tmp_path / "out.jsonl", ["train.precision=fp32", *overrides], **options)
        listed = (each for line in out.read_bytes().splitlines() for each in json.loads(line)["prediction_samples"])
        return [each["prediction_episode"] | {"scores": each.get("prediction_scores")} for each in listed]

    return play
