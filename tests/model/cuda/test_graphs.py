"""CUDA graphs, as far as a CPU can show them: a record of one pass's operators is replayed on the same tensors."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import treadle
from tests.support import helpers
from treadle.model.attention import packed as attention
from treadle.model.cpu import kernels
from treadle.model.cuda import graphs
from treadle.planning import auto, graph_choice
from treadle.types import Batch


class Tape(TorchDispatchMode):
    """Like a graph, it keeps every number and tensor as it was during the recording, and runs no Python again."""

    replays = 0

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        if not operator.is_view:
            self.calls.append((operator, arguments, options or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        Tape.replays += 1
        for operator, arguments, options, recorded in self.calls:
            with torch.autocast("cpu", enabled=False):
                results = operator(*arguments, **options)
            for old, new in zip(tree_leaves(recorded), tree_leaves(results), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


class TapeRecorder:
    def renew(self):
        pass

    def rehearse(self, work):
        work()

    def record(self, work):
        with Tape() as tape:
            work()
        return tape.replay


@pytest.fixture
def taped(monkeypatch):
    monkeypatch.setattr(kernels, "library", lambda: None)  # They are no operators, so a tape would miss them.
    monkeypatch.setattr(graphs, "Recorder", TapeRecorder)
    monkeypatch.setattr(graph_choice, "unmet_requirement", lambda *_: None)
    monkeypatch.setattr(Tape, "replays", 0)
    # A kernel's time can't depend on values here, so the empty examples are dropped as the GPU's kernel skips them.
    monkeypatch.setattr(
        attention, "_runs", lambda lengths, *rest, runs=attention._runs: runs([n for n in lengths if n], *rest)
    )


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("name", "changes"),
    [("llama", {"train.micro_batch": 2}), ("mistral", {"data.pack": True, "lora.train_also": "lm_head"})],
)
def test_a_replayed_run_is_the_plain_run_and_resumes(name, changes, taped, finetune, tiny_model, tmp_path, capsys):
    common = changes | {"model.path": tiny_model(name), "train.cuda_graphs": True}
    finetune(common | {"train.stop_at": 3})
    replayed = finetune(common).output
    assert Tape.replays >= 12 and "turned off" not in capsys.readouterr().err
    plain = finetune(common | {"train.cuda_graphs": False, "output": tmp_path / "plain"}).output
    helpers.assert_same_run(replayed, plain, 1e-4)


def test_a_number_that_the_recording_has_fixed_turns_graphs_off(taped, finetune, monkeypatch, tmp_path, capsys):
    plain = finetune({"train.cuda_graphs": False, "output": tmp_path / "plain"}).output

    def on_the_host(q, k, v, bounds, *how, attend=attention._attention):
        return attend(q, k, v, bounds._replace(lengths=torch.tensor(bounds.lengths.tolist())), *how)

    monkeypatch.setattr(attention, "_attention", on_the_host)
    helpers.assert_same_run(finetune({"train.cuda_graphs": True}).output, plain, 1e-4)
    assert capsys.readouterr().err.count("CUDA graphs are turned off: in the self-check, a replay gives other") == 1


def test_a_finished_run_keeps_no_graph(taped, finetune, monkeypatch):
    made = []
    monkeypatch.setattr(
        graphs, "BackboneGraphs", lambda *how, kind=graphs.BackboneGraphs: made.append(kind(*how)) or made[0]
    )
    finetune({"train.cuda_graphs": True, "train.steps": 1})
    assert Tape.replays and not made[0]._graphs


def test_a_hook_that_changes_the_model_is_heeded(taped, finetune, tmp_path):
    def louder(run):
        for module in run.model.modules() if run.step == 2 else ():
            if hasattr(module, "lora_A"):
                module.scaling["default"] *= 4

    choices = ({"train.cuda_graphs": choice, "output": tmp_path / str(choice)} for choice in (True, False))
    helpers.assert_same_run(*(finetune(changes, hooks=[louder]).output for changes in choices), 1e-4)
    assert Tape.replays


@given(st.lists(st.integers(1, 900), min_size=1, max_size=40))
def test_padding_keeps_each_example_and_adds_little(lengths):
    ids, none = torch.arange(1, sum(lengths) + 1), torch.zeros(0)
    tokens, values = graphs.padded(Batch(ids, -ids, none, none, tuple(lengths), ()))
    padded_ids, positions, offsets = values.tensor_split((tokens, 2 * tokens))
    assert padded_ids[: len(ids)].equal(ids) and positions[: len(ids)].equal(-ids)
    sizes = offsets.diff().tolist()
    assert offsets[0] == 0 and sizes == [*lengths, tokens - len(ids), *[0] * (len(sizes) - len(lengths) - 1)]
    assert len(ids) <= tokens < len(ids) + max(128, len(ids) / 8)


def test_graphs_are_refused_where_they_cannot_run(finetune):
    with pytest.raises(treadle.InputError, match=r"train\.cuda_graphs needs a CUDA GPU and bf16"):
        finetune({"train.cuda_graphs": True})


@pytest.mark.exhaustive
def test_a_plan_drops_graphs_first_where_memory_is_short(finetuning):
    def planned(choice, memory):
        changes = {"train.device": "cuda", "train.precision": "bf16", "train.cuda_graphs": choice}
        changes |= {"model.config": {"hidden_size": 2048, "intermediate_size": 8192}, "train.global_batch": 32}
        changes |= {"train.micro_batch": 32, "train.recompute": False, "data.pack": True}
        return treadle.plan(helpers.recipe("finetune", finetuning, changes), memory=memory)

    roomy = planned("auto", 80 << 30)
    short = roomy["peak_memory_bytes"] - roomy["memory_bytes_by_part"]["graphs"] // 50
    assert "graphs" not in planned("auto", short)["memory_bytes_by_part"]
    assert planned(True, short)["advice"][0].startswith("train.cuda_graphs=false")


def test_a_stored_recipe_leaves_graphs_to_the_next_launch(taped, finetune, monkeypatch):
    monkeypatch.setattr(auto.Plan, "_gains_by_graphs", lambda _: True)
    run = finetune({"train.steps": 1}).output
    assert Tape.replays and treadle.Recipe.load(run / "recipe.yaml").train.cuda_graphs == "auto"
