import os
import shutil

import pytest

from tests.support import helpers
from treadle import Recipe
from treadle.metrics.trackers import start_trackers


@pytest.fixture(autouse=True)
def mlflow(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("MLFLOW_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("DO_NOT_TRACK", "true")  # for the tests' own calls
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    import mlflow

    return mlflow


@pytest.mark.exhaustive
def test_mlflow_gets_one_run_across_a_resume_and_follows_the_environment(pretrain, mlflow, monkeypatch, tmp_path):
    tracked = {"log.to": "mlflow", "log.project": "looms", "log.name": "first", "train.steps": 4}
    pretrain(tracked | {"train.stop_at": 2})
    output = pretrain(tracked).output
    assert not list((tmp_path / "here").iterdir())
    client = mlflow.MlflowClient(f"sqlite:///{output}/mlflow/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("looms").experiment_id])
    assert (run.info.run_name, run.info.status) == ("first", "FINISHED")
    assert run.info.run_id == (output / "mlflow/run-id").read_text() and run.data.params["train.steps"] == "4"
    history = sorted((metric.step, metric.value) for metric in client.get_metric_history(run.info.run_id, "train/loss"))
    assert history == list(enumerate(helpers.column(output), 1))
    assert run.data.metrics["valid/loss"] == helpers.column(output, split="valid")[-1]
    assert mlflow.active_run() is None and not mlflow.is_tracking_uri_set()

    shutil.copy(output / "mlflow/mlflow.db", tmp_path / "team.db")  # a new store takes seconds to create
    (output / "mlflow").rename(tmp_path / "aside")  # as a restart does
    (output / "mlflow").mkdir()
    shutil.copy(tmp_path / "team.db", output / "mlflow/mlflow.db")
    start_trackers(Recipe.load(output / "recipe.yaml"), 0)[0].close()
    assert (output / "mlflow/run-id").read_text() != run.info.run_id

    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{tmp_path}/team.db")
    (tmp_path / "mlflow").mkdir()
    (tmp_path / "mlflow/run-id").write_text("0" * 32)  # of a run in another store
    (tracker,) = start_trackers(Recipe.from_dict({"output": tmp_path, "log": {"to": "mlflow"}}), 0)
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"
    sources = {"c++ (new)": 1.0, "../up": 2.0, "a//b/": 3.0, "布" * 300: 4.0}
    tracker.write({"step": 1, "split": "valid", "pass@1": 0.5, "sources": sources})
    tracker.close()
    assert "MLFLOW_DISABLE_TELEMETRY" not in os.environ
    metrics = mlflow.MlflowClient(uri).get_run((tmp_path / "mlflow/run-id").read_text()).data.metrics
    assert sorted(metrics.values()) == [0.5, 1, 2, 3, 4] and metrics["valid/pass_1"] == 0.5
    assert not (tmp_path / "mlflow/mlflow.db").exists()
