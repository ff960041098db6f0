"""The recipe's schema: every key with its type and default, and the checks between keys.

The docstring of each key is its entry in docs/recipes.md and in the JSON Schema.
"""

import datetime
import os
import re
from collections.abc import Mapping
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    ValidationError,
    model_validator,
)

from treadle.errors import InputError
from treadle.recipe.episodes import EpisodeSettings
from treadle.recipe.parsing import (
    EXCLUSIVE_KEYS,
    Overrides,
    bundled_recipes,
    leaves,
    overridden,
    parse_overrides,
    read_mapping,
    to_yaml,
)
from treadle.recipe.suggestions import suggested_key
from treadle.recipe.versions import upgraded
from treadle.user_code import score_name

LARGEST_DERIVED_BATCH = 16
USUAL_EVAL_BATCHES = 100
OWN_CODE_KEYS = ("objective", "method")
"""The keys that name a user's own function or class, which then defines the training loss."""
METHOD_SECTIONS = ("rl", "preference", "distill", "reward", "classify")
"""The sections that each choose a built-in method. A recipe with none of them trains on the next token."""


def _listed(value: Any) -> Any:
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


def _label_names(value: Any) -> Any:
    """Read labels that are written as `a,b`, and those that YAML has taken for true and false."""
    names = [name.strip() for name in value.split(",")] if isinstance(value, str) else value
    return (
        [str(each).lower() if isinstance(each, bool) else each for each in names] if isinstance(names, list) else names
    )


def _path_text(value: Any) -> Any:
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value  # noqa: PTH111


AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
OneOrMany = BeforeValidator(_listed)
Location = Annotated[str, Field(min_length=1), BeforeValidator(_path_text)]
Locations = Annotated[list[Location], OneOrMany]
Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[list[Text], OneOrMany]
Fraction = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Auto = Literal["auto"]


class Section(BaseModel):
    """The base class of a recipe and of its sections, which are immutable and reject unknown keys."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )


class Model(Section):
    path: Location | None = None
    """A model folder, a finished run's folder or a hub id. Naming a LoRA adapter continues it, on its own base
    model."""
    preset: Annotated[Literal["auto", "tiny", "gpt-124m", "gpt-300m", "llama-1b", "llama-8b"] | None, AnyCase] = None
    """An architecture to train from scratch. `auto` sizes one for the data and `train.flops`, along with its run."""
    config: dict[str, Any] = {}
    """Overrides for the model's transformers config, such as `{attention_dropout: 0.1}`."""
    induction_head: bool = False
    """With `model.preset=auto`, start from weights that can copy from the context. Default there: true for a small
    model that can hold them."""
    trust_remote_code: bool = False
    """Run the code that comes with the model. Only the command line or a Python call can grant this."""
    load_in_4bit: bool = False
    """QLoRA: hold the frozen model in NF4, through bitsandbytes. It works on every backend but deepspeed."""
    train_vision: Annotated[Literal["none", "projector", "all"], AnyCase] = "none"
    """What trains beside the language model when the data has pictures: nothing, the `projector`, or `all` the tower
    too."""
    cache: Location | None = None
    """Where a model from the hub is kept. Default: Hugging Face's own cache."""
    revisions: dict[str, str] = {}
    """The commit, branch or tag to use for each hub id. Default: the newest at the first launch, which is recorded."""


class Tokenizer(Section):
    path: Location | None = None
    """The tokenizer to use. Default: the model's, or with a preset a byte-level BPE trained on the training split."""
    vocab_size: Annotated[int, Field(ge=257)] | None = None
    """The vocabulary size of a newly trained BPE tokenizer. Default: the preset's."""
    keep_size: bool = False
    """Give the model `vocab_size` embeddings even if the BPE finds fewer tokens in the text."""
    chat_template: Location | None = None
    """A Jinja file that replaces the tokenizer's template, or the bundled `builtin:chatml` or `builtin:plain`."""
    template_args: dict[str, Any] = {}
    """Keywords for the chat template, such as `{enable_thinking: false}`. A row's `chat_template_kwargs` win."""
    special_tokens: Texts = []
    """Tokens to add to the vocabulary. The embeddings grow to hold them, and are trained even under LoRA."""
    date: datetime.date | None = None
    """The date given to a chat template that writes today's date. Default: the day of the first launch."""


class Source(Section):
    path: Location
    """A file, folder, glob, Megatron prefix or hub data set id."""
    weight: PositiveFloat | None = None
    """This source's share of the training rows. With no weights, each source's share follows its size."""
    name: str | None = None
    """The source's name in logs and metrics. Default: the file's name."""
    columns: dict[str, str] = {}
    """A map from treadle's field names to the file's columns, as in `{question: problem, answer: solution}`."""
    split: str | None = None
    """The named split of the data set to read. Default: the one that suits `train`, `valid` or `test`."""
    subset: str | None = None
    """The subset (configuration name) of a hub data set."""
    rows: PositiveInt | None = None
    """Take only the first so many rows, before any are held out. Of a hub data set, no more are downloaded."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | int | os.PathLike) else value


SourceList = Annotated[list[Source], OneOrMany]


class Data(Section):
    train: SourceList = []
    """The training data: one source, or a list of sources."""
    valid: SourceList = []
    """The validation data. It replaces the validation share of `split`."""
    test: SourceList = []
    """The test data. It replaces the test share of `split`."""
    seen: SourceList = []
    """Sources that this run does not train on, but whose prompts and passages are still left out of its scores."""
    split: tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat] = (98, 2, 0)
    """The shares of each training source that go to training, validation and test."""
    split_by: Annotated[Literal["prompt", "position"], AnyCase] = "prompt"
    """`prompt` holds out examples by a hash of their prompt. `position` holds out the last rows, as for running
    text."""
    min_valid: NonNegativeInt = 0
    """Raise the validation share to this many examples, up to a fifth of the data. Setting `split` alone clears it."""
    seq_len: Annotated[int, Field(ge=2)] | None = None
    """The sequence length in tokens. Default: a preset's context; for other models 2,048, or their context if
    shorter."""
    truncate: bool | Auto = "auto"
    """Cut examples to `seq_len`; `auto` does if `seq_len` is set. Uncut examples beyond the model's context are
    skipped."""
    loss_on: Annotated[Literal["assistant", "all"], AnyCase] = "assistant"
    """The tokens of an example that count in the loss: `assistant` for the replies, or `all`."""
    system: Text | None = None
    """A system prompt for the chats that have none. The trained model and its later stages use it by default."""
    ignore_fields: Annotated[list[str], OneOrMany] = []
    """Fields of the data to ignore although they look as if they matter, such as a `weight` or an `image`."""
    max_pixels: PositiveInt | None = None
    """The most pixels of a picture that the model is given. It is saved with the model. Default: the processor's."""
    image_root: Location | None = None
    """The folder at which relative paths of pictures start. Default: that of each data file."""
    fetch_images: bool = False
    """Download the pictures that rows name by an http or https URL, and keep them in the cache."""
    image_cache_gib: NonNegativeFloat = 20
    """The most GiB of the cache that hold a frozen vision tower's outputs; 0 keeps none on disk."""
    pack: bool | Auto = "auto"
    """Sequence packing: fill each row with whole examples. `auto` packs unless that leaves too few steps."""
    shuffle: bool = True
    """Shuffle the rows in each epoch; false keeps the order of the file."""
    shuffle_documents: bool = False
    """For running text, also shuffle the documents before each epoch cuts them into rows."""
    reset_position_ids: bool = False
    """For running text, count positions from 0 again after each end-of-document token."""
    reset_attention_mask: bool = False
    """For running text, keep documents from attending to each other."""
    eod_mask_loss: bool = False
    """For running text, do not predict the token that follows an end-of-document token."""
    cache: Location | None = None
    """Where tokenised data is cached. Default: `~/.cache/treadle`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.split[0]:
            raise ValueError("the first share of data.split, for training, must be above 0")
        if len({source.weight is None for source in self.train}) > 1:
            raise ValueError("give every source in data.train a weight, or none")
        if any(source.weight for source in self.valid + self.test + self.seen):
            raise ValueError("only the sources of data.train have weights; remove the others")
        return self


class Lora(Section):
    r: PositiveInt = 16
    """The rank of the adapter's matrices."""
    alpha: PositiveFloat = 32
    """The adapter's output is scaled by alpha / r."""
    dropout: BelowOne = 0.0
    """Dropout on the adapter's input."""
    targets: Annotated[list[str], OneOrMany] = []
    """The names of the layers to adapt, such as q_proj. Default: every linear layer but the output head."""
    dora: bool = False
    """DoRA: also train the magnitude of each output's weights. It runs through PEFT's own layer, which is slower."""
    rslora: bool = False
    """rsLoRA: scale by alpha / √r, which suits high ranks."""
    lr_by_width: bool = False
    """Treat `optim.lr` as the rate for a hidden size of 4,096, and raise it for a smaller one, as `finetune` does."""
    train_also: Texts = []
    """Modules to train in full and save with the adapter, such as lm_head: PEFT's `modules_to_save`."""
    train_tokens: Auto | Texts = "auto"
    """Tokens whose rows in the embeddings and head also train. `auto`: chat template tokens that the base never
    learnt."""
    start_from: Location | None = None
    """An adapter whose weights training starts from. Naming an adapter in `model.path` sets this and the base model."""


class Ternary(Section):
    norm: Annotated[Literal["none", "all"], AnyCase] = "none"
    """`all` puts an RMSNorm before each ternary layer, which GGUF can't hold."""
    schedule: Annotated[Literal["linear", "constant"], AnyCase] = "linear"
    """`linear` raises λ, the strength of the quantisation, to 1 over `warmup_steps`; `constant` starts at 1."""
    warmup_steps: NonNegativeInt | None = None
    """The step at which λ reaches 1. Default: 0 after calibration, otherwise a quarter of the run, up to 1,000."""
    head: bool = False
    """Make the output head ternary too. The embeddings stay float."""
    scale: Annotated[Literal["matrix", "row"], AnyCase] = "matrix"
    """One scale for each `matrix`, or one for each `row`, which is more accurate but which only GGUF can hold."""
    calibration_tokens: Annotated[int, Field(ge=0, le=1 << 24)] | Auto = 0
    """The number of tokens to calibrate on before training; 0 just rounds the weights. `auto` calibrates if it can."""
    own_text: Fraction | Auto = 0.0
    """The share of calibration and training text that the float model writes itself. `auto` is half, or all of it if
    there is no data."""
    keep_float: Auto | Texts = []
    """The names of layers that stay float, such as k_proj. GGUF holds them in 8 bits. `auto` keeps a pretrained model's
    queries and keys, as far as they add 15% to its size."""


class Distill(Section):
    teacher: Location | None = None
    """The teacher, a float model with the same tokenizer: a folder, a finished run or a hub id. Default:
    `model.path`."""
    weight: Fraction = 0.8
    """The share of the loss that is KL divergence from the teacher; the rest is cross-entropy."""
    temperature: PositiveFloat = 1.0
    """The softmax temperature of both models. The KL divergence is scaled by its square."""
    on_policy: bool = False
    """Train by reverse KL alone, on the student's own replies to the data's prompts, sampled at `temperature`."""
    max_tokens: PositiveInt = 256
    """The most tokens in a reply that is sampled for `on_policy`. The default rises to fit the data's own replies."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.on_policy and self.max_tokens != Distill.model_fields["max_tokens"].default:
            raise ValueError("distill.max_tokens is for the student's own replies; add distill.on_policy=true")
        return self


class Preference(Section):
    loss: Annotated[Literal["dpo", "ipo", "simpo", "orpo", "kto"], AnyCase] = "dpo"
    """The loss: `dpo`, `ipo`, `simpo` or `orpo` on pairs, or `kto` on labelled replies or pairs."""
    beta: PositiveFloat = 0.1
    """The β of the preference loss. Under DPO, a higher β keeps the model nearer to the reference."""
    margin: NonNegativeFloat | None = None
    """The target reward margin in `dpo` and `simpo`: SimPO's gamma. Default: 0.5 for `simpo`, otherwise 0."""
    sft_weight: NonNegativeFloat | None = None
    """The weight of an added SFT loss, the chosen reply's mean cross-entropy. Default: 1 for `orpo`, otherwise 0."""
    reference: Location | None = None
    """The reference model for `dpo`, `ipo` and `kto`, with the same tokenizer. Default: the model before training."""
    desirable_weight: PositiveFloat = 1.0
    """KTO's weight for a reply that is labelled true."""
    undesirable_weight: PositiveFloat = 1.0
    """KTO's weight for a reply that is labelled false."""

    @property
    def has_reference(self) -> bool:
        return self.loss in ("dpo", "ipo", "kto")

    @property
    def shared_prefix_cancels(self) -> bool:
        """Whether the tokens with which both replies of a pair begin cancel out of the loss."""
        return self.loss == "dpo" and not self.sft_loss_weight

    @property
    def target_margin(self) -> float:
        """The value of `margin`, or its default for this loss."""
        return (0.5 if self.loss == "simpo" else 0.0) if self.margin is None else self.margin

    @property
    def sft_loss_weight(self) -> float:
        """The value of `sft_weight`, or its default for this loss."""
        return float(self.loss == "orpo") if self.sft_weight is None else self.sft_weight

    @model_validator(mode="after")
    def _check(self) -> Self:
        is_unused = {
            "margin": self.margin is not None and self.loss not in ("dpo", "simpo"),
            "reference": self.reference and not self.has_reference,
            "desirable_weight": self.desirable_weight != 1 and self.loss != "kto",
            "undesirable_weight": self.undesirable_weight != 1 and self.loss != "kto",
        }
        if key := next(filter(is_unused.get, is_unused), None):
            raise ValueError(f"preference.{key} has no part in the {self.loss} loss; remove it")
        return self


class Rl(Section):
    rewards: Locations = []
    """The rewards: built-in metrics such as `final_number`, functions as `FILE.py:name`, judges as `judge:FILE.yaml`,
    or reward models' paths or ids."""
    weights: Annotated[list[float], OneOrMany] = []
    """The weight of each reward in their sum. Default: 1 each."""
    group_size: Annotated[int, Field(ge=2, le=4096)] = 8
    """The number of replies that are sampled for each prompt."""
    max_tokens: PositiveInt = 256
    """The most tokens in one sampled reply. The default rises to fit the data's reference answers."""
    temperature: Annotated[float, Field(ge=0.01)] = 1.0
    """The temperature for sampling and for the log-probabilities in the loss. No top-p, as the two would then
    differ."""
    kl: NonNegativeFloat = 0.0
    """The weight of the KL penalty against the model as it was before training."""
    advantage: Annotated[Literal["grpo", "dr_grpo", "rloo"], AnyCase] = "grpo"
    """`grpo`, `dr_grpo` or `rloo`: how advantages are computed within a group, and how the loss is normalised."""
    reward_seconds: PositiveFloat | None = 900
    """The time limit for one call of a reward function, of an environment, or of an agent's own work; null is none."""
    loss: Annotated[Literal["clip", "cispo", "gspo"], AnyCase] = "clip"
    """How the loss limits the probability ratio, which differs from 1 only with `updates` or `lag`."""
    clip_low: BelowOne | None = None
    """The ratio is clipped at 1 minus this. Default: 0.2, or 0.0003 for `gspo`. `cispo` has no lower limit."""
    clip_high: PositiveFloat | None = None
    """The ratio is clipped at 1 plus this. Default: 0.28, 0.0004 for `gspo`, or 4 for `cispo`."""
    updates: Annotated[int, Field(ge=1, le=64)] = 1
    """The number of updates on each step's samples."""
    refill: bool = False
    """Dynamic sampling: replace the groups whose rewards are all equal, in up to three more rounds of sampling."""
    cut_off: Annotated[Literal["score", "drop"], AnyCase] = "score"
    """A sample that a limit has cut off is rewarded as it stands with `score`, and left out of training with `drop`."""
    lag: Annotated[int, Field(ge=0, le=8)] = 0
    """A step trains on samples from the weights of this many steps before, so `engine` can sample during training."""
    engine: Text | None = None
    """The address of a `treadle serve --accept-weights` or a vLLM that samples, such as `http://127.0.0.1:8000`."""
    tools: Locations = []
    """Functions that the model may call, each as `FILE.py:name`, which may also name a list of them."""
    environment: Location | None = None
    """A class with `reset`, as `FILE.py:Name`, or a dict of such classes by the rows' `environment` column."""
    agent: Location | None = None
    """An async function of a row and an OpenAI client that returns a reward, as `FILE.py:name`."""
    max_turns: Annotated[int, Field(ge=1, le=1000)] = 10
    """The most replies of the model in one episode."""
    episode_tokens: PositiveInt | None = None
    """The most tokens that tools and turns may add to a row's prompt. Default: 4,096, or 4 times `max_tokens`."""
    tool_seconds: PositiveFloat = 60
    """The time after which a tool's call is given up, and the model is told so."""
    tool_characters: Annotated[int, Field(ge=100)] = 8000
    """The length to which a tool's result is cut."""
    tool_threads: bool = True
    """Run plain tools and environments on threads. With false they take turns on the main thread, as in TRL."""
    columns: Auto | Texts = "auto"
    """The columns that the environment or agent reads, which count in a row's identity; `*` is all of them."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.agent and (self.tools or self.environment):
            raise ValueError("an agent calls its own tools; keep either rl.agent, or rl.tools and rl.environment")
        if self.loss == "cispo" and self.clip_low is not None:
            raise ValueError("rl.loss=cispo has no lower limit on the ratio; remove rl.clip_low")
        if self.engine and not re.fullmatch(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/[\w./-]*)?", self.engine):
            raise ValueError("rl.engine must be an address such as http://127.0.0.1:8000, with no name or password")
        return self

    def require_no_idle_keys(self) -> None:
        """Raise InputError for a key that has no effect. Python may add code after a recipe is made."""
        has_tools, has_own_code = self.tools or self.environment, self.environment or self.agent
        for names, is_used, needed in (
            (("max_turns", "episode_tokens"), has_tools or self.agent, "rl.tools, rl.environment or rl.agent"),
            (("tool_seconds", "tool_characters", "tool_threads"), has_tools, "rl.tools or rl.environment"),
            (("columns",), has_own_code, "rl.environment or rl.agent"),
            (("clip_low", "clip_high"), self.updates > 1 or self.lag, "rl.updates or rl.lag"),
        ):
            for name in names if not is_used else ():
                if getattr(self, name) != Rl.model_fields[name].default:
                    raise InputError(
                        f"rl.{name} has no effect without {needed}. Name one, also to resume, or leave it out."
                    )


class Reward(Section):
    margin: NonNegativeFloat = 0.0
    """The lead that the loss asks of the chosen reply's reward."""
    center: NonNegativeFloat = 0.0
    """The weight of the squared sum of a pair's rewards, which keeps rewards near 0. 0.01 is usual."""


class Classify(Section):
    kind: Annotated[Literal["auto", "single", "multi", "number"], AnyCase] = "auto"
    """What a row has: a `single` label, several (`multi`) or a `number`. `auto` goes by the training rows."""
    labels: Annotated[list[Text], Field(min_length=2), BeforeValidator(_label_names)] | None = None
    """The labels, in the order of the head's outputs. Default: those of the training rows, sorted."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.kind == "number" and self.labels:
            raise ValueError("a number has no classify.labels; remove them")
        return self


class Optim(Section):
    name: Annotated[Literal["adamw", "muon"], AnyCase] = "adamw"
    """`adamw`, or `muon`, which updates the hidden matrices and leaves the rest to AdamW at the same learning rate."""
    lr: NonNegativeFloat = 3e-4
    """The peak learning rate."""
    embedding_lr_scale: NonNegativeFloat | None = None
    """A factor on the learning rate of the embeddings and head. Default: 1, or 0.1 after ternary calibration."""
    min_lr: NonNegativeFloat = 0.0
    """The learning rate at the end of the decay."""
    warmup_steps: NonNegativeInt | None = None
    """The number of steps of linear warm-up. Default: none."""
    warmup_ratio: Fraction | None = None
    """The warm-up as a share of the run."""
    schedule: Annotated[Literal["cosine", "linear", "constant", "wsd"], AnyCase] = "cosine"
    """The learning-rate schedule: `cosine`, `linear`, `constant`, or `wsd`, which holds the peak, then decays
    linearly."""
    decay_ratio: Annotated[float, Field(gt=0, le=1)] = 0.4
    """The share of the run over which `wsd` decays."""
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.95)
    """The decay rates of AdamW's two moments. `model.preset=auto` raises the second to 0.99 for a small batch."""
    eps: PositiveFloat = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay, on matrices only."""
    clip: NonNegativeFloat | None = 1.0
    """Gradient clipping: the largest gradient norm. 0 or null turns clipping off."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_lr > self.lr:
            raise ValueError(f"optim.min_lr ({self.min_lr}) is above optim.lr ({self.lr}); lower it")
        return self


class Train(Section):
    steps: PositiveInt | None = None
    """The length of the run in optimizer steps."""
    epochs: PositiveFloat | None = None
    """The length of the run in passes over the data. Default: 1, if neither `steps` nor `rows` is set."""
    rows: PositiveInt | None = None
    """The length of the run in rows, counted over all ranks."""
    flops: Annotated[float, Field(ge=1e9, le=1e26)] | None = None
    """The budget of arithmetic for which `model.preset=auto` sizes a run. Default: 1.5e13, or 1e16 on a CUDA GPU."""
    global_batch: Annotated[int, Field(ge=1, le=1 << 20)] | None = None
    """The rows, pairs or prompts in a step, over all ranks. Default: 16, or fewer if that leaves under 100 steps."""
    micro_batch: PositiveInt | Auto = "auto"
    """The rows (in RL, samples) in one forward pass. `auto` goes by tokens, and may split a row between its
    examples."""
    accumulation: PositiveInt | None = None
    """Gradient accumulation: the micro-batches per rank in a step. It sets `global_batch` at the first launch."""
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16"], AnyCase] = "auto"
    """Matmuls run in `fp32`, `bf16` or `fp16`; trained weights stay fp32. `auto` takes bf16 if the hardware has it."""
    tf32: bool = False
    """On CUDA, let fp32 matmuls use TF32: several times faster, but runs then agree only to about 1e-3."""
    compile: bool | Auto = "auto"
    """Run each transformer block through `torch.compile`. `auto` does if the run is long enough to repay it."""
    compile_regions: bool | Auto = "auto"
    """If blocks are not compiled, compile just their norms, RoPE and activations, and the loss. `auto` does on CUDA."""
    cuda_graphs: bool | Auto = "auto"
    """Replay the forward and backward passes as CUDA graphs. `auto` does for LoRA on one GPU, if a step is small.
    Generation on a GPU replays graphs too, unless this is false."""
    recompute: bool | Auto = "auto"
    """Activation (gradient) checkpointing of each block. `auto` uses it where a row would not fit otherwise."""
    offload_activations: bool | Auto = "auto"
    """Keep each recomputed block's input in host memory. `auto` does on CUDA, where a row would not fit otherwise."""
    tile_mlp: bool | Auto = "auto"
    """Run each MLP on 4,096 tokens at a time, and again in the backward pass. `auto` does where a row needs it."""
    fp8: bool = False
    """Run the blocks' matmuls in float8, through torchao. It needs an Ada or Hopper GPU or later; a CPU emulates it."""
    int8: bool = False
    """Store and multiply the blocks' frozen weights in int8: those of LoRA's base, a teacher or a reference model."""
    device: Annotated[Literal["auto", "cpu", "cuda", "mps"], AnyCase] = "auto"
    """The device to run on. `auto` takes the first available of `cuda`, `mps` and `cpu`."""
    resume: Location | None = None
    """A checkpoint to resume from, as long as `output` has no checkpoint of its own."""
    accept_changes: Annotated[list[Annotated[str, Field(pattern=r"^optim\.")]], OneOrMany] = []
    """Keys of `optim` that may differ from the checkpoint's, such as a lower `optim.lr` after a divergence."""
    stop_at: PositiveInt | None = None
    """Save a checkpoint and stop after this step."""
    max_minutes: PositiveFloat | None = None
    """Save a checkpoint and stop this many minutes after the launch."""


BACKEND_KEYS = {  # the keys of `parallel` that only some backends support
    "offload": ("fsdp", "deepspeed"),
    "deepspeed_config": ("deepspeed",),
    "zero_stage": ("deepspeed",),
    "shard_size": ("fsdp",),
    "context": ("ddp", "fsdp"),
    "experts": ("fsdp",),
}


class Parallel(Section):
    backend: Annotated[Literal["auto", "single", "ddp", "fsdp", "deepspeed"], AnyCase] = "auto"
    """`single`, `ddp`, `fsdp` or `deepspeed`. `auto` goes by the other `parallel` keys, the ranks and the model's
    size."""
    offload: bool = False
    """CPU offload: keep the optimizer's state, and sharded weights, in host memory. For fsdp and deepspeed."""
    deepspeed_config: Location | None = None
    """A DeepSpeed config file, in JSON or YAML."""
    zero_stage: Annotated[int, Field(ge=1, le=3)] | None = None
    """DeepSpeed's ZeRO stage. Default: the config file's, or 3 with no file."""
    shard_size: PositiveInt | None = None
    """Hybrid sharding (HSDP): the number of ranks in each FSDP group, which holds one replica. Default: all ranks."""
    context: PositiveInt = 1
    """Context parallelism: the number of ranks that share each row. For ddp and fsdp."""
    experts: PositiveInt = 1
    """Expert parallelism: the number of ranks over which an MoE model's experts are spread. For fsdp."""

    @property
    def implied_backend(self) -> str:
        """The backend that the `parallel` keys ask for, or `auto` if they leave it open."""
        if self.backend != "auto":
            return self.backend
        if self.deepspeed_config or self.zero_stage:
            return "deepspeed"
        return "fsdp" if self.shard_size or self.offload or self.experts > 1 else "auto"

    @property
    def needs_group(self) -> bool:
        """Whether the backend needs a process group even when there is only one process."""
        return self.implied_backend not in ("auto", "single")

    @property
    def group_sizes(self) -> tuple[int | None, int, int]:
        """The sizes of the FSDP shard group, the context-parallel group and the expert-parallel group."""
        return self.shard_size, self.context, self.experts

    @property
    def shards_weights(self) -> bool:
        return self.backend == "fsdp" or self.zero_stage == 3

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key, backends in BACKEND_KEYS.items():
            is_set = getattr(self, key) != Parallel.model_fields[key].default
            if is_set and self.implied_backend not in (*backends, "auto"):
                raise ValueError(
                    f"parallel.{key} is for {' or '.join(backends)}, not {self.implied_backend}; remove it, or use "
                    f"--backend {backends[0]}"
                )
        return self


class Eval(Section):
    every: NonNegativeInt | Auto | None = "auto"
    """Steps between validations; `auto` makes up to five. The last step always has one, and with 0 or null no other."""
    batches: PositiveInt | Auto | None = USUAL_EVAL_BATCHES
    """The most global batches to score; null scores all. `auto` is 100, or fewer when validating a short run."""
    rows: PositiveInt | None = None
    """The most examples, or rows of running text, to score, whatever the batch size. It replaces `batches`."""
    at_start: bool = False
    """Also validate before the first step, as step 0."""
    micro_batch: PositiveInt | None = None
    """The rows in one forward pass, and replies generated at once. Default: as in training; for replies, by device."""
    metrics: Locations = []
    """Metrics for greedy replies: `exact_match`, `contains`, `final_number`, `math`, `json_match`, `tool_calls`,
    `macro_f1`, `judge:FILE.yaml` or `FILE.py:name`."""
    metric_rows: PositiveInt | None = 256
    """The most held-out examples to generate replies for; null takes all."""
    max_tokens: PositiveInt = 256
    """The most tokens in a generated reply. The default rises to fit the held-out reference answers."""
    temperature: Annotated[float, Field(ge=0.01)] | None = None
    """The sampling temperature for held-out prompts, in RL and on-policy distillation. Default: as in training."""
    stop: Texts = []
    """Stop strings: a generated reply ends before the first of them."""
    best: Text = "auto"
    """The score that chooses `best/`: `loss`, a metric, `reward`, `accuracy`, `margin`, `macro_f1` or `r2`. `auto`
    is `reward` in RL, and otherwise the first metric, or `loss` if there is none."""
    patience: PositiveInt | None = None
    """Early stopping: finish the run after this many validations without a new best."""


class Checkpoint(Section):
    every: NonNegativeInt | None = None
    """Steps between checkpoints. A run also saves when it stops or ends."""
    every_minutes: PositiveFloat | None = 30
    """The most minutes between checkpoints."""
    keep: PositiveInt | None = 3
    """How many of the newest checkpoints to keep; null keeps all."""
    final: Annotated[Literal["auto", "last", "best"], AnyCase] = "auto"
    """The weights that `final/` holds: `last` or `best`. `auto` takes the last, unless they are clearly worse."""


class Log(Section):
    every: PositiveInt = 10
    """Steps between logs of the training metrics."""
    to: Annotated[list[Annotated[Literal["tensorboard", "wandb", "mlflow"], AnyCase]], OneOrMany] = ["tensorboard"]
    """The trackers to log to, in addition to metrics.jsonl: `tensorboard`, `wandb` or `mlflow`."""
    dir: Location | None = None
    """TensorBoard's folder. Default: `tensorboard` in the run's folder."""
    project: str | None = None
    """The project in Weights & Biases, or the experiment in MLflow."""
    name: str | None = None
    """The run's name in trackers and reports. Default: its folder's name."""
    samples: Annotated[int, Field(ge=0, le=100)] | list[str] = 3
    """Prompts for the finished model to answer in the report, or how many to take from held-out rows."""
    sample_tokens: PositiveInt = 64
    """The most tokens in each reply to `samples`."""


class Recipe(Section):
    """The whole configuration of a training run."""

    version: Literal[1, 2] = 2
    """The version of the recipe format."""
    output: Location = "runs/run"
    """The run's folder. Default: `runs/<recipe>`."""
    seed: Annotated[int, Field(ge=0, lt=1 << 63)] = 0
    """The random seed for initial weights, data order and dropout."""
    objective: Location | None = None
    """Your own loss, as `FILE.py:name`: a function from each target token's log-probability to its loss."""
    method: Location | None = None
    """Your own training method, as `FILE.py:Name`: a subclass of `treadle.methods.Method`."""
    hooks: Locations = []
    """Your own functions to call after each step, each as `FILE.py:name`."""
    model: Model = Model()
    tokenizer: Tokenizer = Tokenizer()
    data: Data = Data()
    lora: Lora | None = None
    ternary: Ternary | None = None
    distill: Distill | None = None
    preference: Preference | None = None
    rl: Rl | None = None
    reward: Reward | None = None
    classify: Classify | None = None
    optim: Optim = Optim()
    train: Train = Train()
    parallel: Parallel = Parallel()
    eval: Eval = Eval()
    checkpoint: Checkpoint = Checkpoint()
    log: Log = Log()

    _stated: frozenset[str] | None = PrivateAttr(None)
    _replaced: frozenset[str] = PrivateAttr(frozenset())
    _method_class: Any = PrivateAttr(None)  # what `method` names, once a training command has loaded it

    @classmethod
    def load(cls, path: str | os.PathLike[str], overrides: Overrides | None = None) -> Self:
        """Read a YAML file or a bundled recipe. Overrides are `key=value` strings, or a mapping from dotted keys."""
        bundled = bundled_recipes()
        is_bundled = str(path) in bundled and not Path(path).is_file()
        if not is_bundled and not Path(path).is_file():
            raise InputError(f"{path} is neither a file nor a bundled recipe ({', '.join(bundled)}).")
        changes = dict(leaves(parse_overrides(overrides or ())))
        name = _pretraining_recipe(changes) if str(path) == "pretrain" else str(path)
        written = upgraded(overridden({}, read_mapping(bundled[name] if is_bundled else Path(path))))
        if "data.seq_len" in changes and dict(leaves(written)).get("data.truncate") is not None:
            written = overridden(written, {"data.truncate": "auto"})  # the stored value was for the old seq_len
        if (backend := str(changes.get("parallel.backend", "auto")).lower()) != "auto":
            # Choosing a backend resets the file's keys for other backends, so that a stored recipe can switch.
            others = [key for key, backends in BACKEND_KEYS.items() if backend not in backends]
            changes = {f"parallel.{key}": Parallel.model_fields[key].default for key in others} | changes
        recipe = cls.from_dict(overridden({"output": f"runs/{Path(path).stem}"} | written, changes))
        if recipe.model.trust_remote_code and "model.trust_remote_code" not in changes:
            raise InputError(
                f"{path} sets model.trust_remote_code, which a file can't grant. "
                "If you trust the model's code, add model.trust_remote_code=true to the command."
            )
        recipe._stated = frozenset(changes) | frozenset(() if is_bundled else dict(leaves(written)))
        return recipe

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Build a recipe from a nested dictionary, and raise InputError with an explanation if it is not valid."""
        # In YAML, a section whose keys are all commented out is null.
        sections = {name for name, field in cls.model_fields.items() if isinstance(field.default, Section)}
        try:
            return cls.model_validate({k: v for k, v in upgraded(values).items() if v is not None or k not in sections})
        except ValidationError as error:
            raise InputError(_explain(error)) from None

    @property
    def best_measure(self) -> str:
        """The name of the validation score that chooses `best/`: `eval.best`, with `auto` resolved."""
        if self.eval.best != "auto":
            return self.eval.best
        if self.rl or not self.eval.metrics:
            return "reward" if self.rl else "loss"
        return score_name(first) if ":" in (first := self.eval.metrics[0]) else first.lower()

    @property
    def episodes(self) -> EpisodeSettings | None:
        """The settings of episodes, or None unless the recipe names tools, an environment or an agent."""
        if not self.rl or not (self.rl.tools or self.rl.environment or self.rl.agent):
            return None
        self.rl.require_no_idle_keys()
        return EpisodeSettings(**{name: getattr(self.rl, name) for name in EpisodeSettings._fields})

    def replace(self, changes: Mapping[str, Any]) -> Self:
        """Return a copy with the dotted keys of `changes` set. They are not added to `stated_keys`."""
        recipe = self.from_dict(overridden(self.to_dict(), changes))
        recipe._stated, recipe._replaced = self.stated_keys(), self._replaced | frozenset(dict(leaves(changes)))
        recipe._method_class = self._method_class
        return recipe

    def sets(self, key: str) -> bool:
        """Return whether the user or `replace` set this key, its section or a key under it, so that it is not a
        default."""
        given = self.stated_keys() | self._replaced
        return any(f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.") for other in given)

    def stated_keys(self) -> frozenset[str]:
        """Return the dotted keys that the user set, as opposed to those from the schema or a bundled recipe."""
        if self._stated is None:
            return frozenset(dict(leaves(self.model_dump(exclude_unset=True))))
        return self._stated

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and (vars(self), self._stated) == (vars(other), other._stated)

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def to_yaml(self) -> str:
        return to_yaml(self.to_dict())

    @model_validator(mode="after")
    def _check(self) -> Self:
        for group in EXCLUSIVE_KEYS:
            if len(chosen := [key for key in group if attrgetter(key)(self) is not None]) > 1:
                raise ValueError(f"{chosen[0]} and {chosen[1]} are both set; keep one")
        if self.optim.name == "muon" and self.parallel.implied_backend == "deepspeed":
            raise ValueError("Muon needs whole matrices, which DeepSpeed flattens; use fsdp, or optim.name=adamw")
        if self.train.flops and self.model.preset != "auto":
            raise ValueError("train.flops sizes a new model; add model.preset=auto, or give train.steps in its place")
        if self.model.induction_head and self.model.preset != "auto":
            raise ValueError("model.induction_head is only for a new model from model.preset=auto; leave it out")
        if self.model.induction_head and self.ternary:
            raise ValueError("ternary weights can't hold model.induction_head; leave it out")
        if self.lora and self.model.preset:
            raise ValueError("LoRA adapts a trained model, and a preset has no weights; set model.path, or lora=null")
        if self.model.load_in_4bit and not self.lora:
            raise ValueError("model.load_in_4bit freezes the model, so it needs LoRA; add lora.r=16")
        if self.model.load_in_4bit and self.parallel.implied_backend == "deepspeed":
            raise ValueError("deepspeed can't hold the 4-bit weights of model.load_in_4bit; use --backend fsdp")
        if self.model.load_in_4bit and self.lora and self.lora.dora and self.parallel.implied_backend == "fsdp":
            raise ValueError("DoRA can't read 4-bit weights that are sharded; use --backend ddp, or lora.dora=false")
        if self.train.offload_activations is True and self.train.recompute is False:
            raise ValueError(
                "train.offload_activations keeps the inputs of recomputed blocks; add train.recompute=true"
            )
        if self.train.fp8 and (self.ternary or self.model.load_in_4bit or (self.lora and self.lora.dora)):
            raise ValueError("ternary, 4-bit and DoRA layers have products of their own; use train.fp8=false")
        has_float_base = self.lora and not self.model.load_in_4bit
        if self.train.int8 and not (has_float_base or self.distill or (self.preference and self.preference.reference)):
            raise ValueError("this run has no float base under LoRA, teacher or other reference; use train.int8=false")
        if self.train.int8 and has_float_base and self.lora and (self.train.fp8 or self.lora.dora):
            raise ValueError("train.fp8 and DoRA read the base's float weights; use train.int8=false")
        if self.lora and self.ternary:
            raise ValueError("a float adapter can't be merged into ternary weights; add lora=null to train in full")
        if len(chosen := [key for key in (*METHOD_SECTIONS, *OWN_CODE_KEYS) if vars(self)[key]]) > 1:
            raise ValueError(
                f"{chosen[0]} and {chosen[1]} each decide what is minimised; add {chosen[1]}=null, or {chosen[0]}=null"
            )
        if self.distill and self.model.preset and not self.distill.teacher:
            raise ValueError("a preset has no float original to learn from; set distill.teacher, or distill=null")
        if self.tokenizer.vocab_size and (self.tokenizer.path or self.model.path):
            raise ValueError(
                "tokenizer.vocab_size sizes a newly trained tokenizer, but an existing one is used; remove it"
            )
        return self


def _pretraining_recipe(changes: Mapping[str, Any]) -> str:
    """Return the bundled recipe that `pretrain` stands for, which depends on the model that it is given."""
    if changes.get("model.path"):
        return "continue-pretraining"
    return "pretrain" if str(changes.get("model.preset", "auto")).lower() == "auto" else "pretrain-preset"


def known_keys(section: type[Section] = Recipe, prefix: str = "") -> list[str]:
    """Return every dotted key of the recipe, including the names of the sections, in the schema's order."""
    keys = []
    for name, field in section.model_fields.items():
        keys.append(prefix + name)
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Section):
                keys += known_keys(kind, f"{prefix}{name}.")
    return keys


def _explain(error: ValidationError) -> str:
    """Turn pydantic's validation errors into a message that names each recipe key and its problem."""
    known = known_keys()
    problems: dict[str, list[str]] = {}
    for problem in error.errors():
        key = ".".join(str(part) for part in problem["loc"] if not isinstance(part, int))
        value, message = problem["input"], problem["msg"].removeprefix("Value error, ")
        if problem["type"] in ("extra_forbidden", "invalid_key"):
            key += f".{next(iter(value))}" if isinstance(value, dict) and value else ""
            hint = (
                f"Did you mean {meant}?"
                if (meant := suggested_key(key, known))
                else "`treadle recipes --schema` lists every key."
            )
            if key in ("rl.top_p", "rl.top_k", "rl.min_p"):
                hint = (
                    "RL samples from all tokens, as those are the probabilities that it trains. Lower rl.temperature."
                )
            hint = "Did you mean rl.kl?" if key == "rl.beta" else hint
            problems[f"Unknown key {key}. {hint}"] = []
        elif problem["type"] == "value_error":
            problems[f"In the recipe, {message}."] = []
        else:
            while "." in key and key not in known:  # pydantic appends the member of a union that failed
                key = key.rpartition(".")[0]
            message = "should hold keys of its own" if problem["type"] == "model_type" else message
            problems.setdefault(f"{key}={value!r:.80}: ", []).append(message.removeprefix("Input "))
    return "\n".join(head + ", or ".join(dict.fromkeys(reasons)) for head, reasons in problems.items())
