"""Reward models, whole and as adapters, against the scores that TRL's GRPOTrainer gets from them."""

import json
import shutil

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tokenizers import processors
from transformers import AutoModelForSequenceClassification, BertConfig, BertTokenizer

import treadle
from tests.support import helpers
from treadle.inference.reward_files import RewardFiles
from treadle.inference.reward_model import RewardModel, reward_models
from treadle.model.loading.weights import base_fingerprint
from treadle.recipe.schema import Model

PLAIN = ["the loom wea", "a red thread and wool under seven", "布"], ["ves naïve wool", " shuttles", ""]
CHATS = (
    [[{"role": "system", "content": "wool"}, {"role": "user", "content": text}] for text in PLAIN[0]],
    [[{"role": "assistant", "content": text}] for text in PLAIN[1]],
)
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\n' + (m.thinking or '') + m.content }}"
    "{% if 'tool_calls' in m %}{{ m.tool_calls[0].function | tojson }}{% endif %}<|im_end|>{% endfor %}"
)
"""It ends with the padding token, and takes a turn's content to be text, as many published templates do."""


def make_tokenizer():
    """A tokenizer that adds a BOS, which TRL leaves out."""
    tokenizer = helpers.make_tokenizer(TEMPLATE)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer


def scores(folder, prompts, completions, **options):
    return RewardModel(str(folder), Model(), torch.device("cpu"), torch.float32, **options)(prompts, completions)


def fingerprint(folder, cache):
    return RewardFiles.find(folder, Model()).fingerprint(cache)


@pytest.fixture
def trls_scores(tiny_model, tmp_path):
    import trl

    def score(judge, tokenizer, prompts, completions):
        trainer = trl.GRPOTrainer(
            str(tiny_model()),
            judge,
            trl.GRPOConfig(tmp_path / "trl", use_cpu=True, bf16=False, report_to=[]),
            Dataset.from_dict({"prompt": prompts}),
            reward_processing_classes=tokenizer,
        )
        rows = [{"prompt": prompt} for prompt in prompts]
        return pytest.approx(trainer._calculate_rewards(rows, prompts, completions, None)[:, 0].tolist(), abs=1e-5)

    return score


def save_whole(folder):
    torch.manual_seed(0)
    judge = AutoModelForSequenceClassification.from_config(helpers.tiny_config("llama", num_labels=1)).eval()
    judge.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return judge


def save_adapter(base, folder, labels=1, embeddings=None):
    """Save an adapter as RewardTrainer does, and return the model with it on."""
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=labels)
    model.resize_token_embeddings(embeddings, mean_resizing=False)
    settings = LoraConfig(task_type="SEQ_CLS", target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    (adapted := get_peft_model(model, settings)).save_pretrained(folder, save_embedding_layers=bool(embeddings))
    return adapted.eval()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("texts", [PLAIN, CHATS], ids=["plain", "chats"])
def test_a_whole_model_scores_as_in_trl(texts, trls_scores, tmp_path):
    judge = save_whole(tmp_path / "judge")
    assert scores(tmp_path / "judge", *texts) == trls_scores(judge, make_tokenizer(), *texts)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("has_tokenizer", "embeddings"), [(False, None), (True, 384)])
def test_an_adapter_scores_as_in_trl(has_tokenizer, embeddings, trls_scores, tiny_model, tmp_path):
    judge = save_adapter(tiny_model(), tmp_path / "judge", embeddings=embeddings).get_base_model()
    tokenizer = make_tokenizer() if has_tokenizer else helpers.make_tokenizer()
    if has_tokenizer:
        tokenizer.add_tokens("shuttles")
        tokenizer.save_pretrained(tmp_path / "judge")
    for texts in (PLAIN, CHATS):
        assert scores(tmp_path / "judge", *texts) == trls_scores(judge, tokenizer, *texts)


def chat_scores(judge, tokenizer, *first_turns):
    """The scores of the plain texts as chats, each of which goes through the model by itself."""
    chats = (
        [*first_turns, {"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
        for prompt, reply in zip(*PLAIN, strict=True)
    )
    ids = (tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"] for chat in chats)
    return pytest.approx([judge(each).logits.item() for each in ids], abs=1e-5)


def test_a_model_of_treadles_reads_plain_prompts_in_its_stored_chat_format(finetune, tmp_path):
    final = finetune({"lora": None, "train.steps": 1, "data.system": "seven shuttles"}).output / "final"
    judge = AutoModelForSequenceClassification.from_pretrained(final, num_labels=1).eval()
    judge.save_pretrained(final)
    system = {"role": "system", "content": "seven shuttles"}
    assert scores(final, *PLAIN) == chat_scores(judge, helpers.make_tokenizer(), system)


def test_a_stored_run_goes_on_with_the_scores_that_it_had(grpo, monkeypatch, tmp_path):
    """Before version 3, a plain prompt and its reply were read as a chat, and scored at the config's last token."""
    judge = save_whole(tmp_path / "judge")
    assert scores(tmp_path / "judge", *PLAIN, version=2) == chat_scores(judge, make_tokenizer())
    with monkeypatch.context() as earlier:
        for module in ("inputs.opening", "resume"):
            earlier.setattr(f"treadle.planning.{module}.FORMAT_VERSION", 2)
        grpo({"rl.rewards": str(tmp_path / "judge"), "train.steps": 2, "train.stop_at": 1})
    rows = helpers.rollouts(grpo({"rl.rewards": str(tmp_path / "judge"), "train.steps": 2}).output)
    texts = [row["prompt"] for row in rows], [row["reply"] for row in rows]
    assert [row["scores"]["judge"] for row in rows] == pytest.approx(
        scores(tmp_path / "judge", *texts, version=2), abs=1e-5
    )


def test_a_run_with_an_adapter_is_not_resumed_once_its_base_has_changed(grpo, tmp_path):
    save_adapter(base := helpers.save_tiny_model("llama", tmp_path / "base"), tmp_path / "judge")
    rows = helpers.rollouts(grpo({"rl.rewards": str(tmp_path / "judge"), "train.steps": 1}).output)
    assert len({row["scores"]["judge"] for row in rows}) > 1
    helpers.save_tiny_model("llama", base, initializer_range=0.2)
    with pytest.raises(treadle.InputError, match=r"rl\.rewards no longer has the same contents"):
        grpo({"rl.rewards": str(tmp_path / "judge"), "train.steps": 2})


def test_calls_and_reasoning_in_openais_form_reach_the_template(tmp_path):
    judge = save_whole(tmp_path / "judge")
    call = {"id": "call_1", "type": "function", "function": {"name": "weave", "arguments": '{"wool": 7}'}}
    calling = {"role": "assistant", "content": None, "reasoning_content": "red", "tool_calls": [call]}
    plain = {"role": "assistant", "content": "red", "reasoning_content": None, "tool_calls": []}
    found = scores(tmp_path / "judge", [[{"role": "user", "content": "wool"}]] * 2, [[calling], [plain]])
    for score, reply in zip(found, ('red{"name": "weave", "arguments": {"wool": 7}}', "red"), strict=True):
        text = f"<|im_start|>user\nwool<|im_end|><|im_start|>assistant\n{reply}"
        ids = helpers.make_tokenizer()(text, return_tensors="pt")["input_ids"]
        assert score == pytest.approx(judge(ids).logits.item(), abs=1e-5)


def test_an_encoder_reads_a_pair_of_texts_as_it_was_trained_to(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *helpers.WORDS]
    (tokenizer := BertTokenizer({word: index for index, word in enumerate(words)})).save_pretrained(tmp_path)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = BertConfig(vocab_size=len(words), num_labels=1, initializer_range=0.5, **sizes)
    (judge := AutoModelForSequenceClassification.from_config(config).eval()).save_pretrained(tmp_path)
    expected = judge(**tokenizer(["the loom"], ["weaves wool"], return_tensors="pt")).logits.item()
    assert scores(tmp_path, ["the loom"], ["weaves wool"]) == [pytest.approx(expected, abs=1e-5)]


def test_an_adapter_is_found_counted_and_fingerprinted_with_its_base(tmp_path, monkeypatch):
    base, cache = helpers.save_tiny_model("llama", tmp_path / "base"), tmp_path / "cache"
    adapted = save_adapter(base, tmp_path / "judge")
    monkeypatch.chdir(tmp_path)
    assert reward_models(["judge", "contains"]) == ["judge"]
    assert RewardFiles.find("judge", Model()).parameters() == sum(
        parameter.numel() for parameter in adapted.parameters()
    )

    prints = [fingerprint("judge", cache)]
    assert fingerprint(str(shutil.copytree("judge", "copy")), cache) == prints[0]
    for file in (tmp_path / "judge/adapter_model.safetensors", base / "model.safetensors"):
        save_file({name: tensor + 1 for name, tensor in load_file(file).items()}, file)
        prints.append(fingerprint("judge", cache))
    settings = tmp_path / "judge/adapter_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"lora_alpha": 1}))
    assert len({*prints, fingerprint("judge", cache)}) == 4
    assert fingerprint(str(base), cache) == base_fingerprint(str(base), cache)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("two labels", "is no reward model"),
        ("no head", "is no reward model"),
        ("a lost matrix", "has no weights for .*lora_B"),
        ("pickled", "never unpickles"),
        ("pickled base", "can't load the reward model"),
        ("moved base", "is no longer at"),
    ],
)
def test_an_adapter_that_cannot_score_is_refused(fault, message, tmp_path):
    base = helpers.save_tiny_model("llama", tmp_path / "base")
    save_adapter(base, tmp_path / "judge", labels=2 if fault == "two labels" else 1)
    weights = tmp_path / "judge/adapter_model.safetensors"
    if lost := {"no head": "score", "a lost matrix": "1.self_attn.v_proj.lora_B"}.get(fault):
        save_file({name: tensor for name, tensor in load_file(weights).items() if lost not in name}, weights)
    elif fault == "moved base":
        base.rename(tmp_path / "elsewhere")
    elif "pickled" in fault:
        file, name = (base / "model.safetensors", "pytorch_model") if "base" in fault else (weights, "adapter_model")
        torch.save(load_file(file), file.with_name(f"{name}.bin"))
        file.unlink()
    with pytest.raises(treadle.InputError, match=message):
        scores(tmp_path / "judge", *PLAIN)


def test_predictions_that_an_earlier_reward_model_scored_are_not_kept(tiny_model, chats, tmp_path):
    def predict_with_weights_of(seed):
        torch.manual_seed(seed)
        config = helpers.tiny_config("llama", num_labels=1)
        AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path / "judge")
        make_tokenizer().save_pretrained(tmp_path / "judge")
        treadle.predict(tiny_model(), chats, tmp_path / "out.jsonl", max_tokens=2, metrics=str(tmp_path / "judge"))

    predict_with_weights_of(0)
    predict_with_weights_of(0)
    with pytest.raises(treadle.InputError, match="another model, data or settings"):
        predict_with_weights_of(1)
