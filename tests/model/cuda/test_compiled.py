"""Every hand-written backward pass, and every compiled region, through the compiler and without it."""

import copy
import importlib
import pkgutil
from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters
from transformers import AutoModelForCausalLM

import treadle.model
from tests.model.architectures import tiny
from tests.model.quantization.test_ternary import converted, random_model
from tests.support import helpers
from treadle.methods.distillation.losses import distillation
from treadle.model import device_check
from treadle.model.assembly import with_loss
from treadle.model.attention import packed as attention
from treadle.model.cpu import matmul
from treadle.model.cuda.regions import compile_regions
from treadle.model.heads import chunked_loss as head
from treadle.model.lora.adapters import add_adapters
from treadle.model.quantization.ternary import layers as ternary
from treadle.model.self_check import fast_path
from treadle.model.transforms import Compile
from treadle.model.wrapper import ModelWithLoss
from treadle.recipe import Recipe
from treadle.recipe.schema import Lora

CPU = torch.device("cpu")
COVERED = {"_Adapted", "_Product", "_StraightThrough", "_LookedUp", "_Replaced", "RmsNorm", "SwiGlu"}
COVERED |= {"_HeadLoss", "_Logprobs"}
NEVER_COMPILED = {"_Gathered", "_Summed", "_Exchanged", "_FourBitProduct"}  # tests/backends compares their runs
NEVER_COMPILED |= {"_Kernel", "_Replayed"}  # only a GPU takes these, and each has a self-check there


@pytest.fixture(params=["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)])
def compiler(request):
    """aot_eager traces both passes as Inductor does, and spares the C++ compiler."""
    torch._dynamo.reset()
    return partial(torch.compile, backend=request.param)


def assert_compiles_alike(compiler, function, inputs, parameters=(), dtype=torch.float32):
    leaves, results = [*inputs, *(each for each in parameters if each.requires_grad)], []
    for run in (function, compiler(function, fullgraph=True)):
        with matmul.autocast(CPU, dtype):
            output = run(*inputs)
        torch.manual_seed(0)
        results.append([output, *torch.autograd.grad(output, leaves, torch.randn_like(output))])
    for eager, compiled in zip(*results, strict=True):
        assert eager.any() and (compiled - eager).norm() <= (1e-4 if dtype == torch.float32 else 0.03) * eager.norm()


def activations(width=32):
    return [torch.randn(1, 24, width, requires_grad=True)]


def test_these_tests_know_every_hand_written_backward_pass():
    for module in pkgutil.walk_packages(treadle.model.__path__, "treadle.model."):
        importlib.import_module(module.name)
    ours = [kind for kind in torch.autograd.Function.__subclasses__() if kind.__module__.startswith("treadle.")]
    assert {kind.__name__ for kind in ours} == COVERED | NEVER_COMPILED


@pytest.mark.parametrize(
    ("name", "dtype"), [("llama", torch.float32), ("llama", torch.bfloat16), ("gpt2", torch.float32)]
)
def test_lora(name, dtype, compiler):
    model = random_model(name)
    add_adapters(model, Lora(r=4), 0, "")
    layer = next(module for module in model.modules() if hasattr(module, "lora_B"))
    torch.nn.init.normal_(layer.lora_B.default.weight)
    assert_compiles_alike(compiler, layer, activations(), layer.parameters(), dtype)


@pytest.mark.parametrize(
    ("way", "strength", "sharded"),
    [("float", 0.5, False), ("float", 1, False), ("int8", 1, False), ("int8", 1, True), ("lookup", 1, False)],
)
def test_ternary_layers(way, strength, sharded, compiler, monkeypatch):
    monkeypatch.setattr(ternary, "has_int8", lambda device: way == "int8")
    monkeypatch.setattr(ternary, "prefers_lookups", lambda device: way == "lookup")
    layer = converted("llama", strength, sharded=sharded)[0].model.layers[0].mlp.up_proj
    assert_compiles_alike(compiler, layer, activations(), layer.parameters())


def test_a_ternary_head(compiler):
    head = converted("phi", 1, head=True)[0].get_output_embeddings()
    assert_compiles_alike(compiler, head, activations(), head.parameters())


def test_onednn_products(compiler, monkeypatch):
    monkeypatch.setattr(matmul, "ONEDNN", True)
    matmul.use_fastest_linears(layer := torch.nn.Linear(32, 8))
    assert_compiles_alike(compiler, layer, activations(), layer.parameters())


def test_attention(compiler):
    bounds = attention.boundaries((9, 15), CPU)

    def attend(*tensors):
        return attention.packed_attention(None, *tensors, None, treadle_boundaries=bounds, sliding_window=6)[0]

    assert_compiles_alike(compiler, attend, [torch.randn(1, heads, 24, 8, requires_grad=True) for heads in (4, 2, 2)])


@pytest.mark.parametrize("part", ["input_layernorm", "mlp"])
def test_the_cpu_kernels_give_way_to_the_compiler(part, compiler):
    layer = ModelWithLoss(random_model("llama"), True, torch.float32).model.model.layers[0].get_submodule(part)
    assert_compiles_alike(compiler, layer, activations(), layer.parameters())


@pytest.mark.parametrize(("softcap", "kind"), [(None, "summed"), (3.0, "distilled"), (3.0, "logprobs")])
def test_the_loss(softcap, kind, compiler, monkeypatch):
    monkeypatch.setattr(head.kernels, "can_take", lambda *_: False)
    torch.manual_seed(0)
    tensors = [torch.randn(shape, requires_grad=True) for shape in [(40, 8), (50, 8), (50,)]]
    targets, teacher, factors = torch.randint(50, (40,)), torch.randn(40, 50), torch.randn(40)
    loss = distillation(targets, teacher.__getitem__, 0.7, 2) if kind == "distilled" else head.cross_entropy(targets)
    results = []
    for chunk in (head.chunk_loss, compiler(head.chunk_loss, fullgraph=True)):
        chunked = head.ChunkedHead(0.5, softcap, chunk, most_rows=20)
        value = (
            chunked.logprobs(targets, *tensors) @ factors if kind == "logprobs" else chunked.summed(loss, *tensors)[0]
        )
        results.append([value, *torch.autograd.grad(value, tensors)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("name", "regions"),
    [
        ("qwen3", {"_whole", "_gated", "_rotated"}),
        ("gemma2", {"_whole", "_gated", "_rotated"}),
        ("phi3", {"_whole", "_halves_gated", "_rotated"}),
        ("mixtral", {"_whole", "_rotated"}),
        ("phi", {"_whole", "_rotated"}),
    ],
)
def test_regions(name, regions, compiler):
    model, batch, called = random_model(name, attn_implementation="eager"), fast_path._batch(), set()

    def noting(function):
        compiled = compiler(function, fullgraph=True)
        return lambda *arguments, **options: called.add(function.__name__) or compiled(*arguments, **options)

    fast = with_loss(copy.deepcopy(model), True, CPU, torch.float32)
    compile_regions(fast.model, noting)
    expected = fast_path.loss_and_gradients(ModelWithLoss(model, False, torch.float32), batch)
    assert not called, "another model of the architecture was changed"
    torch.testing.assert_close(fast_path.loss_and_gradients(fast, batch), expected, rtol=1e-3, atol=1e-3)
    assert called == regions


@pytest.mark.parametrize("name", ["llama", pytest.param("mixtral", marks=pytest.mark.exhaustive)])
@pytest.mark.exhaustive
def test_blocks_share_their_graphs(name, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    graphs = []
    for layers in (2, 5):
        model = AutoModelForCausalLM.from_config(helpers.tiny_config(name, num_hidden_layers=layers))
        add_adapters(model, Lora(r=4), 0, "")
        Compile(whole_blocks=True, ragged=True).apply(scorer := with_loss(model, True, CPU, torch.bfloat16).train())
        counters.clear()
        scorer(fast_path._batch())
        graphs.append(counters["stats"]["unique_graphs"])
    assert graphs[0] == graphs[1] > 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("changes", [{"lora.r": 4}, {"ternary.norm": "none"}], ids=["lora", "ternary"])
def test_whole_compiled_blocks_pass_the_self_check(changes, monkeypatch):
    monkeypatch.setattr(ternary, "has_int8", lambda device: True)
    monkeypatch.setattr(ternary, "prefers_lookups", lambda device: False)
    recipe = Recipe().replace({"train.precision": "fp32", "train.compile": True} | changes)
    assert device_check.disagreement(helpers.tiny_config("llama"), recipe, CPU, True, True) is None


@pytest.mark.parametrize(
    ("name", "key", "precision"),
    [
        ("mixtral", "compile_regions", "bf16"),  # in which alone experts are compiled
        ("gpt_oss", "compile", "bf16"),
        pytest.param("qwen3_5_text", "compile", "fp32", marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.exhaustive
def test_compiled_experts_sinks_and_recurrence_pass_the_self_check(name, key, precision, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    recipe = Recipe().replace({"train.precision": precision, f"train.{key}": True})
    assert device_check.disagreement(tiny.published_config(name), recipe, CPU, True, True) is None
