"""The loss and gradient of a real update on episodes from other weights, against a plain reference and against TRL."""

import copy
from types import SimpleNamespace

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.methods.rl.test_losses import assert_same
from treadle.backends.single import Single
from treadle.methods.rl import rewarded
from treadle.methods.rl.policy_gradient import PolicyGradient

TEMPERATURE, KL = 0.8, 0.2
RANGES = {"clip": (0.2, 0.28), "cispo": (None, 0.3), "gspo": (0.02, 0.03)}
CASES = [(loss, source) for source in ("lag", "updates", "server") for loss in RANGES]


@pytest.fixture
def last_update(play, caller, inputs, monkeypatch):
    """Trains, and returns the episodes, weights and gradient of an update whose ratios are not 1.

    For `server`, the drawn log-probabilities are disturbed, as a server's rounding would do less boldly.
    """

    def run(loss, source):
        found = SimpleNamespace(weights=[], losses=[], rows=[])
        models = [AutoModelForCausalLM.from_pretrained(caller, attn_implementation="eager") for _ in range(3)]
        found.reference, found.at_sampling, found.policy = models

        def example(segment, advantage, weight, make=rewarded._example):
            if source == "server":
                segment.logprobs = [each + (at % 5 - 2.2) for at, each in enumerate(segment.logprobs)]
            found.rows.append((len(found.weights), segment, advantage))
            return make(segment, advantage, weight)

        def call(objective, model, batch, call=PolicyGradient.__call__):
            found.losses.append((len(found.weights), (result := call(objective, model, batch)).metrics))
            return result

        def step(backend, lr, update=Single.step):
            found.weights.append(copy.deepcopy(backend.model.model.state_dict()))
            found.gradients = [parameter.grad.clone() for parameter in backend.model.model.parameters()]
            return update(backend, lr)

        monkeypatch.setattr(rewarded, "_example", example)
        monkeypatch.setattr(PolicyGradient, "__call__", call)
        monkeypatch.setattr(Single, "step", step)
        changes = {"rl.environment": f"{inputs}/agents.py:Counter", "lora": None, "data.split": [1, 0, 0], "rl.kl": KL}
        changes |= {"rl.loss": loss, "rl.temperature": TEMPERATURE, "optim.lr": 0.01, "train.micro_batch": 5}
        changes |= {} if loss == "clip" else dict(zip(("rl.clip_low", "rl.clip_high"), RANGES[loss], strict=True))
        changes |= {"rl.lag": 1, "train.steps": 2} if source == "lag" else {"rl.updates": 2, "train.steps": 1}
        if source == "server":
            monkeypatch.setattr("treadle.methods.rl.method.RemoteServer.at", lambda address: None)
            changes["rl.engine"] = "http://127.0.0.1:1"
        play(changes)
        found.at_sampling.load_state_dict(found.weights[0])
        found.policy.load_state_dict(found.weights[1])
        found.rows = [row[1:] for row in found.rows if row[0] == (source == "lag")]
        found.tokens = sum(len(segment.sampled) for segment, _ in found.rows)
        sums = {
            name: sum(each[name].item() for number, each in found.losses if number)
            for name in ("loss", "clipped_share")
        }
        found.line = {name: total / found.tokens for name, total in sums.items()}
        assert 0.02 < found.line["clipped_share"] < 0.98
        assert any(len(segment.sampled) <= segment.sampled[-1] - segment.sampled[0] for segment, _ in found.rows)
        return found

    return run


def logprobs(model, segment):
    ids, at = torch.tensor(segment.ids), torch.tensor(segment.sampled)
    return (model(ids[None]).logits[0, at - 1] / TEMPERATURE).log_softmax(-1)[range(len(at)), ids[at]]


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("loss", "source"), CASES)
def test_against_a_plain_reference(loss, source, last_update):
    found, total, (low, high) = last_update(loss, source), 0, RANGES[loss]
    for segment, advantage in found.rows:
        own, old = logprobs(found.policy, segment), logprobs(found.at_sampling, segment).detach()
        ratio = (own - old).exp()
        if loss == "gspo":  # as GSPO-token, which is GSPO itself unless the tokens' weights differ
            ratio = (
                (own - old).mean().exp().detach() * (own - own.detach()).exp()
                if source == "server"
                else (own - old).mean().exp().expand(len(own))
            )
        if loss == "cispo":
            terms = -ratio.clamp(max=1 + high).detach() * advantage * own
        else:
            terms = -torch.min(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)
        if source == "server":
            weight = (old - torch.tensor(segment.logprobs)).exp()
            terms = terms * weight * (weight >= 0.5) * (weight <= 5)
        gap = logprobs(found.reference, segment).detach() - own
        total += (terms + KL * (own - old).exp() * (gap.exp() - gap - 1)).sum()
    assert_same(found, total / found.tokens)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.sampled(1)
@pytest.mark.parametrize(("loss", "source"), [case for case in CASES if case != ("gspo", "server")])
def test_against_trl(loss, source, last_update, caller, tmp_path):
    """With a server's weights by token, TRL's GSPO spreads each weight over the whole reply, and ours does not."""
    import trl

    found, (low, high) = last_update(loss, source), RANGES[loss]
    options = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none", "beta": KL}
    options |= {"temperature": TEMPERATURE, "loss_type": "cispo" if loss == "cispo" else "dapo", "epsilon": low or 0.2}
    options |= {
        "epsilon_high": high + (loss == "cispo"),
        "importance_sampling_level": "sequence" if loss == "gspo" else "token",
    }
    data, tokenizer = Dataset.from_list([{"prompt": "a"}]), AutoTokenizer.from_pretrained(caller)
    trainer = trl.GRPOTrainer(
        found.policy, lambda **_: [], trl.GRPOConfig(tmp_path, **options), data, processing_class=tokenizer
    )
    trainer.current_gradient_accumulation_steps = 1
    trainer.use_vllm = trainer.vllm_importance_sampling_correction = source == "server"
    trainer.vllm_importance_sampling_mode = "token_mask"
    trainer.vllm_importance_sampling_clip_min, trainer.vllm_importance_sampling_clip_max = 0.5, 5.0
    trainer.model.train()
    total = 0
    for segment, advantage in found.rows:
        ids, first = torch.tensor([segment.ids]), segment.sampled[0]

        def spread(values, segment=segment, first=first):
            return torch.zeros(len(segment.ids)).index_put([torch.tensor(segment.sampled)], values.detach())[
                None, first:
            ]

        inputs = {
            "prompt_ids": ids[:, :first],
            "completion_ids": ids[:, first:],
            "advantages": torch.tensor([advantage]),
        }
        inputs |= {f"{part}_mask": torch.ones_like(inputs[f"{part}_ids"]) for part in ("prompt", "completion")}
        inputs |= {
            "tool_mask": spread(torch.ones(len(segment.sampled))).long(),
            "old_per_token_logps": spread(logprobs(found.at_sampling, segment)),
            "ref_per_token_logps": spread(logprobs(found.reference, segment)),
            "sampling_per_token_logps": spread(torch.tensor(segment.logprobs or [0.0] * len(segment.sampled))),
            "num_items_in_batch": torch.tensor(found.tokens),
        }
        total += trainer.compute_loss(trainer.model, inputs)
    assert_same(found, total)
