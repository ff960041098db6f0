"""The loss and gradient of a run's real second step, against a plain reference and against TRL."""

import copy
from types import SimpleNamespace

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM

import treadle
from tests.support import helpers
from treadle.backends.single import Single
from treadle.methods.context.rollouts import Rollouts

SIZE, MAX_TOKENS = 4, 6
CASES = [
    ("mistral", "grpo", 1.0, 0.0),
    ("gemma2", "grpo", 0.7, 0.3),
    ("mistral", "dr_grpo", 0.7, 0.3),
    ("bloom", "rloo", 0.7, 0.0),
]


def reward(completion_ids, question):
    """Some groups have no signal, and some samples no reward."""
    return [
        1.0 if len(text) % 2 else None if ids[0] % 7 == 0 else sum(ids) % 5 / 4
        for ids, text in zip(completion_ids, question, strict=True)
    ]


@pytest.fixture
def second_step(monkeypatch):
    """Trains for two steps, and returns what the second saw and found."""

    def run(train, folder, changes, **options):
        found = SimpleNamespace(reference=AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager"))
        found.policy = copy.deepcopy(found.reference)

        def own_replies(rollouts, asked, *how, draw=Rollouts.own_replies):
            rollouts.sampler.stop_ids |= set(range(3, 60))  # so that replies differ in length
            found.groups = rollouts.grouped(asked, replies := draw(rollouts, asked, *how))
            return replies

        def step(backend, lr, update=Single.step):
            found.policy.load_state_dict(backend.model.model.state_dict())
            found.gradients = [parameter.grad.clone() for parameter in backend.model.model.parameters()]
            return update(backend, lr)

        monkeypatch.setattr(Rollouts, "own_replies", own_replies)
        monkeypatch.setattr(Single, "step", step)
        common = {"model.path": folder, "lora": None, "train.steps": 2, "train.global_batch": 6}
        found.line = helpers.metrics(train(common | {"data.split": [1, 0, 0]} | changes, **options).output)[-1]
        found.samples = [(prompt.ids, reply.ids) for group in found.groups for prompt, reply in group]
        assert len({len(reply) for _, reply in found.samples}) > 2
        return found

    return run


@pytest.fixture
def rl_step(second_step, grpo, tiny_model):
    def run(model, advantage, temperature, kl):
        settings = {"rl.advantage": advantage, "rl.temperature": temperature, "rl.kl": kl, "rl.rewards": []}
        found = second_step(grpo, tiny_model(model), settings | {"rl.max_tokens": MAX_TOKENS}, rewards=reward)
        rewards = reward([ids for _, ids in found.samples], [p.text for group in found.groups for p, _ in group])
        found.rewards = torch.tensor([torch.nan if each is None else each for each in rewards]).view(-1, SIZE)
        assert 0 < found.line["no_signal_share"] < 1 and (not kl or found.line["kl"] > 1e-3)
        return found

    return run


def all_logprobs(model, prompt, reply, temperature):
    return (model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1] / temperature).log_softmax(-1)


def logprobs(model, prompt, reply, temperature):
    return all_logprobs(model, prompt, reply, temperature)[range(len(reply)), reply]


def assert_same(found, loss):
    assert found.line["loss"] == pytest.approx(loss.item(), rel=1e-4, abs=1e-6)
    assert_same_gradient(found, loss)


def assert_same_gradient(found, loss):
    expected = torch.autograd.grad(loss, list(found.policy.parameters()))
    floor = 1e-7 * max(each.norm() for each in expected)  # a key's bias has no gradient but rounding
    for mine, theirs in zip(found.gradients, expected, strict=True):
        assert (mine - theirs).norm() <= 1e-4 * theirs.norm() + floor


@pytest.mark.parametrize(
    ("model", "advantage", "temperature", "kl"),
    [*CASES, ("qwen3_5_text", "rloo", 1.3, 0.3), ("mixtral", "grpo", 1.0, 0.0)],
)
@pytest.mark.sampled(1)
def test_against_a_plain_reference(model, advantage, temperature, kl, rl_step):
    found, total, divergence = rl_step(model, advantage, temperature, kl), 0, 0
    for number, sample in enumerate(found.samples):
        group, place = found.rewards[number // SIZE], number % SIZE
        others = torch.cat([group[:place], group[place + 1 :]])
        lead = group[place] - (others if advantage == "rloo" else group).nanmean()
        lead = lead / (group[~group.isnan()].std() + 1e-4) if advantage == "grpo" else lead
        own = logprobs(found.policy, *sample, temperature)
        gap = logprobs(found.reference, *sample, temperature).detach() - own
        total += ((own - own.detach()).exp() * (kl * (gap.exp() - gap - 1) - lead.nan_to_num())).sum()
        divergence += (gap.exp() - gap - 1).sum().item()
    tokens, samples = sum(len(reply) for _, reply in found.samples), len(found.samples)
    assert_same(found, total / {"grpo": tokens, "dr_grpo": samples * MAX_TOKENS, "rloo": samples}[advantage])
    assert found.line["reward"] == pytest.approx(found.rewards.nanmean().item())
    assert not kl or found.line["kl"] == pytest.approx(divergence / tokens, rel=1e-3)


def trls_loss(trainer, found):
    """With treadle's samples in place of its own. The rewards, advantages and loss are TRL's."""
    trainer._generate_single_turn = lambda *_, **__: trainer.generated([reply for _, reply in found.samples])
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    rows = [
        {"prompt": [{"role": "user", "content": prompt.text}], "question": prompt.text}
        for group in found.groups
        for prompt, _ in group
    ]
    return trainer.compute_loss(trainer.model, trainer._generate_and_score_completions(rows))


def trls_options(found, tmp_path):
    options = {"output_dir": tmp_path, "use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    sizes = {"per_device_train_batch_size": len(found.samples), "max_completion_length": MAX_TOKENS}
    data = {"train_dataset": Dataset.from_list([{"prompt": "a"}]), "processing_class": helpers.make_tokenizer()}
    return options | sizes | {"report_to": "none"}, data


@pytest.mark.sampled(1)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("model", "advantage", "temperature", "kl"), CASES)
def test_against_trls_trainers(model, advantage, temperature, kl, rl_step, tmp_path):
    """RLOO is compared without KL: TRL subtracts that from the reward, and treadle adds it to the loss as in GRPO. And
    by its gradient alone: TRL's ratio is of whole replies, so its loss is the mean advantage, which is always 0."""
    import trl

    found = rl_step("mistral" if model == "bloom" else model, advantage, temperature, kl)
    options, data = trls_options(found, tmp_path)
    options |= {"num_generations": SIZE, "temperature": temperature, "beta": kl}
    options |= {"loss_type": "dr_grpo", "scale_rewards": "none"} if advantage == "dr_grpo" else {}
    kind, config = (trl.RLOOTrainer, trl.RLOOConfig) if advantage == "rloo" else (trl.GRPOTrainer, trl.GRPOConfig)
    trainer = kind(
        found.policy, lambda completion_ids, question, **_: reward(completion_ids, question), config(**options), **data
    )
    trainer.generated = (lambda ids: ids) if advantage == "rloo" else (lambda ids: (ids, None, None))
    if kl:  # SDPA would leave out the soft cap
        trainer.ref_model.set_attn_implementation("eager")
    (assert_same_gradient if advantage == "rloo" else assert_same)(found, trls_loss(trainer, found))


@pytest.mark.sampled(1)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("model", "temperature"), [("mistral", 1.0), ("gemma2", 0.7), ("bloom", 1.0)])
def test_on_policy_distillation(model, temperature, second_step, finetune, tiny_model, tmp_path):
    """TRL does not scale by the temperature's square, which treadle does here as in its other distillation."""
    import trl

    settings = {"teacher": tiny_model("qwen2"), "on_policy": True, "temperature": temperature, "max_tokens": MAX_TOKENS}
    found = second_step(finetune, tiny_model(model), {"distill": settings, "train.global_batch": 12})
    teacher, total = AutoModelForCausalLM.from_pretrained(tiny_model("qwen2")).requires_grad_(False), 0
    for sample in found.samples:
        own, theirs = (all_logprobs(each, *sample, temperature) for each in (found.policy, teacher))
        total += torch.nn.functional.kl_div(theirs, own, reduction="sum", log_target=True)
    assert_same(found, temperature**2 * total / sum(len(reply) for _, reply in found.samples))
    if model != "bloom":
        options, data = trls_options(found, tmp_path)
        config = trl.DistillationConfig(**options, beta=1.0, temperature=temperature)
        trainer = trl.DistillationTrainer(found.policy, teacher, args=config, **data)
        trainer.generated = lambda ids: ids
        assert_same(found, temperature**2 * trls_loss(trainer, found))


def test_a_ternary_student_samples_at_the_strength_that_it_trains_at(ternarizing, monkeypatch):
    from treadle.inference.engine import Engine

    strengths = []

    def take(engine, *arguments, take=Engine._pass):
        tokens = take(engine, *arguments)
        strength = engine.served.wrapped.model.model.layers[0].mlp.up_proj.quantizer.strength
        strengths.append(1.0 if strength is None else float(strength))
        return tokens

    monkeypatch.setattr(Engine, "_pass", take)
    changes = {"distill.on_policy": True, "distill.max_tokens": 2, "ternary.warmup_steps": 4, "eval.every": 2}
    treadle.train(helpers.recipe("ternarize", ternarizing, changes | {"train.steps": 4}))
    assert [now for before, now in zip([0, *strengths], strengths, strict=False) if now != before] == [
        0.25,
        0.5,
        1,
        0.75,
        1,
    ]
