import pytest
import yaml

from tests.evaluation.judge.stand_in import standing_in
from tests.support import helpers


@pytest.fixture
def stand_in():
    with standing_in() as server:
        yield server


@pytest.fixture
def judge_file(tmp_path):
    def write(**keys):
        settings = {"rubric": "Be kind.", "scale": [1, 5], "model": "wise"} | keys
        (file := tmp_path / "kind.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
        return file

    return write


@pytest.fixture(scope="session")
def judge_model(inputs):
    return helpers.save_tiny_model("llama", inputs / "judge", max_position_embeddings=1024, initializer_range=1.0)
