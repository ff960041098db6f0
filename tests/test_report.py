import subprocess
import sys


def test_a_run_does_not_import_plotly():
    code = "import sys; sys.modules['plotly'] = None; import treadle.training.run, treadle.report"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_without_plotly_a_run_finishes_and_the_report_names_the_remedy(pretrain, cli, monkeypatch, capsys):
    for name in ("plotly", "plotly.offline"):
        monkeypatch.setitem(sys.modules, name, None)
    outcome = pretrain({"train.steps": 1})
    lines = [line for line in "".join(capsys.readouterr()).splitlines() if "pip install plotly" in line]
    assert outcome.finished and len(lines) == 1 and "No report" in lines[0]
    code, _, err = cli("report", outcome.output)
    assert code == 2 and "pip install plotly" in err and not (outcome.output / "report.html").exists()
