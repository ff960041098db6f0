"""What the GPU's path computes, as far as a CPU can show it."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_mask
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm

from tests.support import helpers
from treadle.model.assembly import with_loss
from treadle.model.attention import efficient, flex
from treadle.model.attention import packed as attention
from treadle.model.cpu import matmul
from treadle.model.cuda import fused_norms
from treadle.model.heads import chunked_loss as head
from treadle.model.lora import adapters as lora
from treadle.model.self_check import fast_path

CPU = torch.device("cpu")


def visible(lengths, window):
    example = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    return (example == example[:, None]).tril().triu(1 - (window or len(example)))


def plain_attention(q, k, v, lengths, window, softcap):
    """From and to [tokens, heads, size], with a scale of 1."""
    q, k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1).transpose(0, 1) for each in (q, k, v))
    scores = softcap * torch.tanh(q @ k.mT / softcap) if softcap else q @ k.mT
    return (scores.masked_fill(~visible(lengths, window), -torch.inf).softmax(-1) @ v).transpose(0, 1)


def operands(tokens):
    torch.manual_seed(0)
    return [torch.randn(tokens, heads, 16, requires_grad=True) for heads in (4, 2, 2)]


@given(st.lists(st.integers(1, 400), min_size=1, max_size=4), st.sampled_from([0, 1, 100, 128, 129, 300]))
def test_the_block_mask_shows_exactly_what_a_query_may_see(lengths, window):
    mask, tokens = flex.block_mask(tuple(lengths), window, CPU), sum(lengths)

    def pairs(name):
        counts, indices = (mask.tables[f"{name}_{part}"][0, 0] for part in ("num_blocks", "indices"))
        blocks = torch.zeros_like(indices, dtype=torch.bool)
        blocks.scatter_(1, indices.long(), torch.arange(len(counts)) < counts[:, None])
        return blocks.repeat_interleave(flex.BLOCK, 0).repeat_interleave(flex.BLOCK, 1)[:tokens, :tokens]

    by_token, expected = (
        create_mask(mask.for_torch().mask_mod, 1, 1, tokens, tokens, "cpu")[0, 0],
        visible(lengths, window),
    )
    assert by_token.equal(expected) and (pairs("full_kv") | pairs("kv") & by_token).equal(expected)
    assert not (pairs("full_kv") & pairs("kv")).any()
    assert pairs("q").T.equal(pairs("kv")) and pairs("full_q").T.equal(pairs("full_kv"))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@torch.no_grad()
def test_the_call_of_flex_attention():
    lengths, tensors = (150, 20), [each.detach() for each in operands(170)]
    actual = flex._attend(*tensors, flex.block_mask(lengths, 40, CPU), 1.0, 2.0)
    torch.testing.assert_close(actual, plain_attention(*tensors, lengths, 40, 2.0))


def test_rows_of_one_length():
    tensors = operands(30)
    torch.testing.assert_close(
        attention._row_attention(*tensors, 10, 1.0), plain_attention(*tensors, (10,) * 3, 0, None)
    )


@given(st.lists(st.integers(1, 30), min_size=1, max_size=3), st.integers(0, 20), st.sampled_from([None, 2.0]))
def test_tiled_attention(lengths, window, softcap):
    tensors, bounds = operands(sum(lengths)), attention.boundaries(tuple(lengths), CPU)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "TILE", 7)
        outputs = attention._general_attention(*tensors, bounds, 1.0, window, 0.0, softcap)
    results = (outputs, plain_attention(*tensors, lengths, window, softcap))
    torch.testing.assert_close(
        *([each, *torch.autograd.grad(each.square().sum(), tensors)] for each in results), rtol=1e-4, atol=2e-4
    )


def documented_kernel(q, k, v, offsets, longest, scale, window):
    """What the memory-efficient kernel is documented to compute."""
    lengths = offsets.diff().tolist()
    assert q.shape[2] == k.shape[2] and longest == max(lengths) and offsets.dtype == torch.int32
    documented_kernel.workspaces.append(len(lengths) * -(-longest // efficient.BLOCK))
    return plain_attention(q[0] * scale, k[0], v[0], lengths, window, None)[None]


@given(st.lists(st.sampled_from([1, 5, 64, 300]), min_size=1, max_size=8), st.sampled_from([0, 7]))
def test_the_calls_of_the_efficient_kernel(lengths, window):
    tensors, documented_kernel.workspaces = operands(sum(lengths)), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(efficient._Kernel, "apply", documented_kernel)
        actual = efficient.attention(*tensors, lengths, 1.0, window)
    torch.testing.assert_close(actual, plain_attention(*tensors, lengths, window, None), rtol=1e-4, atol=1e-4)
    assert max(documented_kernel.workspaces) <= 2 * sum(-(-length // efficient.BLOCK) for length in lengths)


@pytest.mark.parametrize(
    ("kernel", "complaint"),
    [
        (documented_kernel, None),
        (lambda *how: documented_kernel(*how[:-1], None), "it gives other values"),
        (efficient._Kernel.apply, "it fails"),  # A CPU has no such kernel.
    ],
    ids=["sound", "no-window", "missing"],
)
def test_the_efficient_kernel_is_taken_only_if_it_is_right(kernel, complaint, monkeypatch):
    documented_kernel.workspaces, warnings = [], []
    monkeypatch.setattr(efficient._Kernel, "apply", kernel)
    monkeypatch.setattr(efficient.log, "warning", lambda _, reason: warnings.append(reason))
    with torch.inference_mode():  # as a caller of `generate` may have it
        verdict = efficient.is_sound.__wrapped__(CPU, torch.float32, (16, 24), True, attention._by_example)
    assert verdict == (not complaint)
    assert [reason[: len(complaint)] for reason in warnings] == [complaint] * bool(complaint)


@pytest.mark.parametrize("softcap", [None, 3.0])
def test_a_padded_vocabulary_changes_no_loss_and_no_gradient(softcap, monkeypatch):
    monkeypatch.setattr(head, "vocabulary_padding", lambda size, _, pad=head.vocabulary_padding: pad(size, "cuda"))
    torch.manual_seed(0)
    hidden, weight, bias = tensors = [torch.randn(shape, requires_grad=True) for shape in ((9, 8), (51, 8), (51,))]
    targets, logits = torch.randint(51, (9,)), hidden @ weight.T + bias
    actual = head.ChunkedHead(1, softcap, most_rows=4).summed(head.cross_entropy(targets), *tensors)[0]
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    expected = torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
    torch.testing.assert_close(*([each, *torch.autograd.grad(each, tensors)] for each in (actual, expected)))


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
def test_lora_in_the_order_that_a_gpu_takes(has_bias, compile, monkeypatch):
    monkeypatch.setattr(lora, "_adds_base_last", lambda x: True)
    torch.manual_seed(0)
    x, a, b = tensors = [torch.randn(shape, requires_grad=True) for shape in ((5, 8), (2, 8), (6, 2))]
    weight, bias = torch.randn(6, 8), torch.randn(6) if has_bias else None

    def adapted(x, a, b):
        return lora._Adapted.apply(x, None, weight, None, bias, a, b, 1.5)

    actual = (torch.compile(adapted, backend="aot_eager", fullgraph=True) if compile else adapted)(*tensors)
    expected = torch.nn.functional.linear(x, weight + 1.5 * b @ a, bias)
    results = ([each, *torch.autograd.grad(each.square().sum(), tensors)] for each in (actual, expected))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


class Watching(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.largest, self.multiplied = 0, set()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        self.largest = max(self.largest, result.numel() if isinstance(result, torch.Tensor) else 0)
        if "grouped_mm" in operator.name():
            self.multiplied |= {each.dtype for each in arguments[:2]}
        return result


@pytest.mark.parametrize(("window", "softcap"), [(0, 2.0), (1500, None)])
def test_caps_and_windows_never_hold_every_score(window, softcap):
    with Watching() as seen:
        bounds = attention.boundaries((2048,), CPU)
        attention._general_attention(*operands(2048), bounds, 1.0, window, 0.0, softcap).sum().backward()
    assert 0 < seen.largest <= 4 * attention.TILE * 2048


@pytest.mark.parametrize("packed", [False, True])
def test_experts_that_train_are_multiplied_in_the_runs_precision(packed):
    model = AutoModelForCausalLM.from_config(helpers.tiny_config("mixtral"))
    with Watching() as seen:
        with_loss(model, packed, CPU, torch.bfloat16)(fast_path._batch())["loss"].backward()
    assert seen.multiplied == {torch.bfloat16}
    assert all(parameter.grad.dtype == torch.float32 and parameter.grad.any() for parameter in model.parameters())


def test_in_fp16_a_loss_scale_cures_the_heads_gradient():
    """Summed over these rows it is 200,000, and fp16 ends at 65,504."""
    hidden, targets = torch.full((2000, 8), 100.0), torch.zeros(2000, dtype=torch.long)
    weight = torch.zeros(50, 8, requires_grad=True)
    with matmul.autocast(CPU, torch.float16):
        actual = head.ChunkedHead(1, None).summed(head.cross_entropy(targets), hidden, weight, None)[0] / 2000
    expected = torch.nn.functional.cross_entropy(hidden @ weight.T, targets)
    torch.testing.assert_close(*(torch.autograd.grad(each, weight) for each in (actual, expected)), rtol=2e-3, atol=0)


@pytest.mark.parametrize("shape", [(16,), (2, 16)], ids=["shared by the heads", "by head"])
@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_fused_norm_gives_the_values_and_type_of_the_models_own(dtype, weight_dtype, shape):
    torch.manual_seed(0)
    norm, x = LlamaRMSNorm(shape, eps=0.1), torch.randn(3, 2, 16).to(dtype)
    norm.weight.data = torch.randn(shape).to(weight_dtype)
    with torch.autocast("cpu", torch.bfloat16):
        expected = norm(x)
        with fused_norms.fused([norm]):
            torch.testing.assert_close(norm(x), expected)


def test_only_llamas_norm_is_fused_and_only_for_a_while():
    model = torch.nn.Sequential(Qwen3RMSNorm(16), GemmaRMSNorm(16), torch.nn.LayerNorm(16))
    model[0].forward = compiled = lambda x: x
    norms = fused_norms.fusable_norms(model)
    assert norms == [model[0]]
    with pytest.raises(KeyboardInterrupt), fused_norms.fused(norms):
        assert model[0].forward is not compiled
        raise KeyboardInterrupt
    assert model[0].forward is compiled
