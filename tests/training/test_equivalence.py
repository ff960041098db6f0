"""treadle's losses against a plain loop, and against itself with other settings that must not matter."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import helpers
from tests.support.helpers import ARCHITECTURES, assert_same_run, column

IN_FILE_ORDER = {"data.shuffle": False, "data.pack": False, "optim.schedule": "constant", "optim.warmup_steps": 0}
IN_FILE_ORDER |= {"data.split_by": "position"}


def encode(tokenizer, pair):
    """Input ids and transformers' unshifted labels: the answer and its closing token, without the newline after."""
    question = [{"role": "user", "content": pair["question"]}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    ids = tokenizer.apply_chat_template([*question, {"role": "assistant", "content": pair["answer"]}])["input_ids"]
    return torch.tensor([ids]), torch.tensor([[-100] * len(prompt) + ids[len(prompt) : -1] + [-100]])


def plain_loop(folder, pairs, lora, steps, batch):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    router_weight = getattr(model.config, "router_aux_loss_coef", 0)
    if lora:
        torch.manual_seed(0)
        model = get_peft_model(model, LoraConfig(r=4, lora_alpha=32, target_modules="all-linear"))
    trainable = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trainable if (p.ndim > 1) == matrix], "weight_decay": 0.1 * matrix}
        for matrix in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, lr=3e-3, betas=(0.9, 0.999))
    losses, norms = [], []
    for step in range(steps):
        examples = [encode(tokenizer, pair) for pair in pairs[step * batch : (step + 1) * batch]]
        counts = [(labels != -100).sum().item() for _, labels in examples]
        losses.append(0.0)
        for (ids, labels), count in zip(examples, counts, strict=True):
            output = model(input_ids=ids, labels=labels, use_cache=False)
            (output.loss * count / sum(counts)).backward()
            router_loss = router_weight * output.aux_loss if router_weight else 0
            losses[-1] += (output.loss - router_loss).item() * count / sum(counts)
        norms.append(torch.nn.utils.clip_grad_norm_(trainable, 1.0).item())
        optimizer.step()
        optimizer.zero_grad()
    return losses, norms, model


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.sampled(8)
def test_ten_steps_match_a_plain_loop(name, lora, finetune, tiny_model, pairs, capsys):
    folder = tiny_model(name)
    changes = IN_FILE_ORDER | {"model.path": folder, "train.steps": 10, "optim.weight_decay": 0.1}
    output = finetune(changes | ({} if lora else {"lora": None})).output
    assert ("own forward pass" in capsys.readouterr().err) == (name == "bloom")

    losses, norms, trained = plain_loop(folder, pairs, lora, steps=10, batch=3)
    assert column(output) == pytest.approx(losses, abs=1e-4)
    assert column(output, "grad_norm") == pytest.approx(norms, rel=1e-3)
    assert ("aux_loss" in helpers.metrics(output)[0]) == (name == "mixtral")

    # What was saved opens in the plain libraries, as the model that the plain loop trained.
    opened, report = AutoModelForCausalLM.from_pretrained(
        folder if lora else output / "final", attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    opened = PeftModel.from_pretrained(opened, output / "final") if lora else opened
    ids = torch.arange(3, 40)[None]
    torch.testing.assert_close(opened(input_ids=ids).logits, trained.eval()(input_ids=ids).logits, atol=5e-3, rtol=0)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("name", ["llama", "mixtral", "qwen3_5_text", "bloom"])
@pytest.mark.sampled(1)
def test_micro_batch_and_recompute_change_nothing(name, lora, finetune, tiny_model, tmp_path):
    common = {"model.path": tiny_model(name), "train.steps": 3} | ({} if lora else {"lora": None})
    expected = finetune(common).output
    for number, change in enumerate([{"train.micro_batch": 1}, {"train.micro_batch": 2, "train.recompute": True}]):
        assert_same_run(finetune(common | change | {"output": tmp_path / str(number)}).output, expected, 1e-4)


def test_packing_changes_nothing(finetune, tmp_path):
    everything_in_one_step = {"train.steps": None, "train.epochs": 1, "train.global_batch": 64, "lora": None}
    packed = finetune(everything_in_one_step | {"data.pack": True}).output
    apart = finetune(everything_in_one_step | {"data.pack": False, "output": tmp_path / "apart"}).output
    assert_same_run(packed, apart, 1e-5)


def test_a_short_answer_does_not_weigh_as_much_as_a_long_one(finetune, tiny_model, tmp_path):
    pairs = [{"question": "red", "answer": "a"}, {"question": "red", "answer": " ".join(["wool"] * 50)}]
    data = helpers.write_jsonl(tmp_path / "two.jsonl", pairs)
    losses, norms, _ = plain_loop(tiny_model(), pairs, lora=False, steps=1, batch=2)
    for micro_batch in (1, 2):
        changes = {"data.train": data, "data.split": [1, 0, 0], "train.steps": 1, "train.global_batch": 2, "lora": None}
        output = finetune(
            IN_FILE_ORDER | changes | {"train.micro_batch": micro_batch, "output": tmp_path / str(micro_batch)}
        ).output
        assert column(output) == pytest.approx(losses, abs=1e-5)
        assert column(output, "grad_norm") == pytest.approx(norms, rel=1e-5)


@pytest.mark.parametrize("job", ["pretrain", pytest.param("finetune", marks=pytest.mark.exhaustive)])
@pytest.mark.exhaustive
def test_compiling_changes_nothing_and_resumes_exactly(job, request, tmp_path, monkeypatch):
    from torch._dynamo.utils import counters

    run = request.getfixturevalue(job)
    expected = run().output
    compiled = {"train.compile": True, "train.recompute": job == "finetune", "train.micro_batch": 5}
    monkeypatch.setattr("treadle.model.cpu.matmul.ONEDNN", job == "finetune")
    counters.clear()
    output = run(compiled | {"output": tmp_path / "compiled"}).output
    assert 2 <= counters["stats"]["unique_graphs"] <= 6  # a few for the blocks and the loss, not one for each length
    assert not counters["graph_break"]
    assert_same_run(output, expected, 1e-4)
    assert helpers.weights(output / "final").keys() == helpers.weights(expected / "final").keys()

    run(compiled | {"output": tmp_path / "resumed", "train.stop_at": 2})
    helpers.assert_identical_runs(run(compiled | {"output": tmp_path / "resumed"}).output, output)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("name", ["phi", "gpt2"])
@pytest.mark.sampled(1)
def test_onednn_matmuls_change_nothing(name, lora, finetune, tiny_model, tmp_path, monkeypatch):
    finetune({"train.steps": 1})  # the first run of a process measures the peak speed, with oneDNN where that is faster
    monkeypatch.setattr("treadle.model.cpu.matmul.SMALL_PRODUCT", 0)
    outputs = []
    for onednn in (False, True):
        monkeypatch.setattr("treadle.model.cpu.matmul.ONEDNN", onednn)
        changes = {"model.path": tiny_model(name), "output": tmp_path / str(onednn)} | ({} if lora else {"lora": None})
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            outputs.append(finetune(changes | {"train.steps": 3}).output)
        assert any("linear_pointwise" in event.name() for event in helpers.events(profile)) == onednn
    assert_same_run(*outputs, 1e-4)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_differs_only_by_rounding(precision, lora, finetune, tmp_path):
    common = {"lora.alpha": 4} if lora else {"lora": None}  # mild enough for fp16 to skip no step
    expected = finetune(common).output
    output = finetune(common | {"train.precision": precision, "output": tmp_path / precision}).output
    assert column(output) != column(expected)
    assert_same_run(output, expected, 0.05)
    assert {tensor.dtype for tensor in helpers.weights(output / "final").values()} == {torch.float32}
