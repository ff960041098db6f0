"""The `treadle` command line. Each command imports its modules only when it runs, so that `--help` is instant."""

import json
import os
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from treadle.cli.help import common_keys
from treadle.errors import DISK_REMEDIES, InputError, TreadleError, printable

app = typer.Typer(
    help="Train any Hugging Face causal language model from one recipe.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

TemplateArgs = Annotated[
    str | None, typer.Option(metavar="{KEY: VALUE}", help="Keywords for the chat template: '{enable_thinking: false}'.")
]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Recipe keys to set, such as optim.lr=6e-4.")
]
RecipeLine = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="RECIPE [KEY=VALUE]...",
        help="A YAML file or a name from `treadle recipes`, then keys to set and any flags that the recipe takes.",
    ),
]
LauncherFile = Annotated[
    str | None, typer.Option("--config", help="A YAML config of the cluster launcher script, in place of RECIPE.")
]
WITH_SCRIPT_FLAGS = {"ignore_unknown_options": True}
ModelName = Annotated[str, typer.Argument(help="A run folder, checkpoint, model or adapter folder, or a hub id.")]
Restart = Annotated[bool, typer.Option("--restart", help="Move an existing run aside and begin again.")]
Nproc = Annotated[int | None, typer.Option(help="Start this many processes (ranks) on this machine.")]
BackendName = Annotated[
    str | None, typer.Option("--backend", help="The training backend: single, ddp, fsdp or deepspeed.")
]
MaxTokens = Annotated[int, typer.Option(help="The most tokens to generate.")]
Temperature = Annotated[float, typer.Option(help="The sampling temperature. 0 is greedy decoding.")]
Raw = Annotated[bool, typer.Option("--raw", help="Do not apply the chat template.")]
Seed = Annotated[int | None, typer.Option(help="A random seed, which makes sampling repeatable.")]
Stop = Annotated[list[str] | None, typer.Option(help="End a reply before this text. Repeat it for several.")]
SchemaFile = Annotated[
    str | None, typer.Option(metavar="FILE", help="Hold each reply to the JSON Schema in this file.")
]
Images = Annotated[
    list[str] | None, typer.Option(metavar="FILE", help="Show this picture to the model. Repeat it for several.")
]
Choices = Annotated[
    str | None,
    typer.Option(metavar="A,B", help="Hold each reply to one of these texts. Put one with a comma in double quotes."),
]
TOP_P_HELP = "Nucleus sampling: draw from the likeliest tokens whose probabilities add up to this."
AdvisedTopP = Annotated[float | None, typer.Option(help=f"{TOP_P_HELP} Default: the model's own.")]
SOURCE_HELP = "The data, all of which is used: a path, or {path: ..., columns: ...}."
METRIC_HELP = (
    "A metric for generated replies: exact_match, contains, final_number, math, json_match, tool_calls, macro_f1, "
    "judge:FILE.yaml or FILE.py:name. Repeat it for several."
)
Metrics = Annotated[list[str] | None, typer.Option(help=METRIC_HELP)]
Samples = Annotated[int, typer.Option(help="The number of replies to draw for each row.")]
SamplesTemperature = Annotated[
    float | None, typer.Option(help="The sampling temperature. Default: 0, which is greedy, or 1 with --samples.")
]
Tools = Annotated[
    list[str] | None,
    typer.Option(metavar="FILE.py:NAME", help="A function, or a list of them, for the model to call. Repeat for more."),
]
Environment = Annotated[
    str | None, typer.Option(metavar="FILE.py:NAME", help="A class with `reset`, in which each row is an episode.")
]
Agent = Annotated[
    str | None, typer.Option(metavar="FILE.py:NAME", help="An async function of a row and an OpenAI client.")
]
MaxTurns = Annotated[int | None, typer.Option(help="The most replies in an episode. Default: 10.")]
SamplesSeed = Annotated[int, typer.Option(help="The random seed for sampling, if the temperature is above 0.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an existing --out file.")]
ModelsAndOverrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[MODEL]... [KEY=VALUE]...", help="Any further models, and recipe keys to set."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import PackageNotFoundError, version

        try:
            print(f"treadle {version('treadle')}")
        except PackageNotFoundError:
            print("treadle (run from its source, not installed)")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print treadle's version.")
    ] = False,
) -> None:
    pass


@app.command(context_settings=WITH_SCRIPT_FLAGS, epilog=common_keys("train"))
def train(
    words: RecipeLine = None,
    restart: Restart = False,
    nproc: Nproc = None,
    backend: BackendName = None,
    config: LauncherFile = None,
) -> None:
    """Train a model from a recipe. Run the same command again to resume."""
    from treadle.cli.arguments import recipe_of
    from treadle.cli.compat.launcher import missing_keys
    from treadle.distributed.launchers import is_first_rank

    recipe = recipe_of(words, config, backend, nproc)
    missing = missing_keys(recipe) if config else []
    if is_first_rank() and not missing:  # Say something now, as the imports that follow take seconds.
        print(printable(f"Starting {recipe.output}"), flush=True)
    from treadle.training import launch

    if missing:
        launch.dry_run(recipe, nproc=nproc)
        if is_first_rank():
            print(f"Training needs {'; and '.join(missing)}.")
        return
    raise typer.Exit(launch.train(recipe, restart=restart, nproc=nproc).exit_code)


def _add_shortcut(recipe: str, help: str) -> None:
    """Add the command `treadle RECIPE`, which is short for `treadle train RECIPE`."""

    @app.command(recipe, help=help, epilog=common_keys(recipe))
    def shortcut(
        overrides: Overrides = None, restart: Restart = False, nproc: Nproc = None, backend: BackendName = None
    ) -> None:
        train([recipe, *(overrides or ())], restart, nproc, backend)


_add_shortcut("pretrain", "Train a model from scratch: treadle pretrain data.train=plays.txt")
_add_shortcut(
    "finetune", "Fine-tune a model, with LoRA by default: treadle finetune model.path=MODEL data.train=chats.jsonl"
)
_add_shortcut(
    "ternarize", "Train a model down to 1.58-bit weights: treadle ternarize model.path=MODEL data.train=text.txt"
)
_add_shortcut(
    "dpo",
    "Tune a model on preferences (DPO, IPO, SimPO, ORPO, KTO): treadle dpo model.path=MODEL data.train=pairs.jsonl",
)
_add_shortcut(
    "grpo",
    "RL from rewards (GRPO, Dr. GRPO, RLOO): treadle grpo model.path=MODEL data.train=FILE rl.rewards=final_number",
)
_add_shortcut("reward", "Train a reward model on pairs: treadle reward model.path=MODEL data.train=pairs.jsonl")
_add_shortcut("classify", "Train a classifier on labels: treadle classify model.path=MODEL data.train=tickets.csv")


@app.command(context_settings=WITH_SCRIPT_FLAGS, epilog=common_keys("plan"))
def plan(
    words: RecipeLine = None,
    nproc: Annotated[int, typer.Option(help="The total number of ranks, over all nodes.")] = 1,
    backend: BackendName = None,
    memory: Annotated[
        str | None,
        typer.Option(
            help="Plan for another machine with this much memory per rank, such as 80GiB. Add train.device=cuda."
        ),
    ] = None,
    nodes: Annotated[int | None, typer.Option(help="The number of machines. Default: one for every 8 GPUs.")] = None,
    host_memory: Annotated[str | None, typer.Option(help="One node's RAM, such as 1TiB.")] = None,
    peak_tflops: Annotated[
        float | None, typer.Option(help="One device's peak TFLOP/s. Default with --memory: an H100's.")
    ] = None,
    share_of_peak: Annotated[float, typer.Option(help="The share of the peak TFLOP/s that the run reaches.")] = 0.4,
    link_gb_per_s: Annotated[
        float | None,
        typer.Option(help="The bandwidth into one rank, in GB/s. Default: 200 within a node, 25 across nodes."),
    ] = None,
    config: LauncherFile = None,
    as_json: AsJson = False,
) -> None:
    """Show a run's size, length and memory, and whether it fits, without starting it."""
    from treadle.cli.arguments import recipe_of

    recipe = recipe_of(words, config, backend, nproc)
    from treadle.cli.views import show_plan
    from treadle.planning.commands import plan as summary

    found = summary.plan(
        recipe,
        nproc=nproc,
        memory=memory,
        nodes=nodes,
        host_memory=host_memory,
        peak_tflops=peak_tflops,
        share_of_peak=share_of_peak,
        link_gb_per_s=link_gb_per_s,
    )
    print(json.dumps(found)) if as_json else show_plan(found)


@app.command(context_settings=WITH_SCRIPT_FLAGS, epilog=common_keys("inspect"))
def inspect(
    words: RecipeLine = None,
    examples: Annotated[int, typer.Option(help="How many examples to show, in file order.")] = 3,
    step: Annotated[int | None, typer.Option(help="Show this step's rows, exactly as they are trained on.")] = None,
    config: LauncherFile = None,
    as_json: AsJson = False,
) -> None:
    """Show the data that a recipe will train on, with the tokens that count in the loss marked."""
    from treadle.cli.arguments import recipe_of

    recipe = recipe_of(words, config)
    from treadle.cli.views import show_inspection
    from treadle.planning.commands.inspection import inspect_with_format

    found, chat_format = inspect_with_format(recipe, examples, step)
    print(json.dumps(found)) if as_json else show_inspection(found, chat_format)


@app.command(context_settings=WITH_SCRIPT_FLAGS, epilog=common_keys("tokenize"))
def tokenize(
    out: Annotated[str, typer.Option(metavar="PREFIX", help="Writes PREFIX.bin and PREFIX.idx.")],
    words: RecipeLine = None,
) -> None:
    """Tokenise a recipe's training data, and write it as Megatron .bin and .idx files."""
    from treadle.cli.arguments import recipe_of

    recipe = recipe_of(words)
    from treadle.planning.commands import inspection

    inspection.tokenize(recipe, out)


@app.command(epilog=common_keys("train"))
def sweep(
    recipe: Annotated[str, typer.Argument(help="A YAML file or a name from `treadle recipes`.")],
    over: Annotated[list[str], typer.Option(metavar="KEY=[A,B]", help="A key and its values. Repeat it for a grid.")],
    overrides: Overrides = None,
    restart: Restart = False,
    nproc: Nproc = None,
    backend: BackendName = None,
) -> None:
    """Train a grid of runs and rank them: treadle sweep finetune --over 'optim.lr=[1e-4,1e-3]' ..."""
    from treadle.cli.views import show_ranking
    from treadle.distributed.launchers import is_first_rank
    from treadle.training import sweep as grid

    overrides = [*(overrides or ()), *([f"parallel.backend={backend}"] if backend else [])]
    ranking = grid.sweep(recipe, over, overrides, nproc=nproc, restart=restart)
    if is_first_rank():
        show_ranking(ranking)
    raise typer.Exit(ranking.exit_code)


@app.command("eval", epilog=common_keys("eval"))
def evaluate(
    model: ModelName,
    overrides: ModelsAndOverrides = None,
    data: Annotated[str | None, typer.Option(help=SOURCE_HELP)] = None,
    metric: Metrics = None,
    samples: Samples = 1,
    temperature: SamplesTemperature = None,
    top_p: Annotated[float, typer.Option(help=TOP_P_HELP)] = 1.0,
    seed: SamplesSeed = 0,
    out: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="A .jsonl file for each row's replies and scores. Several models also get a report beside it, "
            "or only the report if FILE ends in .html.",
        ),
    ] = None,
    overwrite: Overwrite = False,
    max_tokens: Annotated[
        int | None,
        typer.Option(help="The most tokens in a reply. Default: 256, or more to fit the references; or a task's own."),
    ] = None,
    stop: Stop = None,
    schema: SchemaFile = None,
    choices: Choices = None,
    tools: Tools = None,
    environment: Environment = None,
    agent: Agent = None,
    max_turns: MaxTurns = None,
    tasks: Annotated[str | None, typer.Option(metavar="A,B", help="The lm-evaluation-harness tasks to run.")] = None,
    include_path: Annotated[str | None, typer.Option(help="A folder of your own harness tasks.")] = None,
    limit: Annotated[int | None, typer.Option(help="The most rows to score in each task.")] = None,
    num_fewshot: Annotated[
        int | None, typer.Option(help="The number of few-shot examples in each task's prompts.")
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Apply the chat template to the tasks' prompts.")] = False,
    run_task_code: Annotated[
        bool, typer.Option("--run-task-code", help="Allow tasks that run the code which the model writes.")
    ] = False,
    template_args: TemplateArgs = None,
    as_json: AsJson = False,
) -> None:
    """Measure a model's loss and task metrics on a file, compare several models, or run lm-evaluation-harness."""
    from treadle.cli.scores import show_comparison, show_score, show_tasks

    models, overrides = _models_and_overrides(model, overrides)
    overrides = _with_template_args(overrides, template_args)
    flags = {
        "include_path": include_path,
        "limit": limit,
        "num_fewshot": num_fewshot,
        "chat": chat or None,
        "run_task_code": run_task_code or None,
    }
    task_options: dict = {name: value for name, value in flags.items() if value is not None}
    if (data is None) == (tasks is None):
        raise InputError("Give either --data FILE or --tasks A,B.")
    if tasks is not None:
        if metric or stop:
            raise InputError("--metric and --stop are for --data. A task has its own.")
        if schema is not None or choices is not None:
            raise InputError("--schema and --choices are for --data. A task reads its replies in its own way.")
        if tools or environment or agent or max_turns is not None:
            raise InputError("--tools, --environment, --agent and --max-turns are for --data. A task has one turn.")
        if models[1:]:
            raise InputError(f"--tasks takes one model, and {models[1]} is no key=value. Run each model in turn.")
        if (samples, temperature, top_p, seed, out, overwrite) != (1, None, 1, 0, None, False):
            raise InputError("--samples, --temperature, --top-p, --seed, --out and --overwrite are for --data.")
        from treadle.evaluation.harness import evaluate_tasks

        return show_tasks(evaluate_tasks(model, tasks, overrides, max_tokens=max_tokens, **task_options), as_json)
    if task_options:
        raise InputError(f"--{next(iter(task_options)).replace('_', '-')} is for --tasks. Leave it out.")
    from treadle.evaluation import command
    from treadle.report.comparison import compare

    options: dict[str, Any] = {
        "metrics": metric or (),
        "samples": samples,
        "temperature": temperature,
        "top_p": top_p,
        "seed": seed,
        "max_tokens": max_tokens,
        "stop": stop or (),
        "schema": schema,
        "choices": choices,
        "out": out,
        "overwrite": overwrite,
        "tools": tools or (),
        "environment": environment,
        "agent": agent,
        "max_turns": max_turns,
    }
    if models[1:]:
        with redirect_stdout(sys.stderr):  # a user's metric may print
            comparison = compare(models, _source(str(data)), overrides, **options)
        return show_comparison(comparison, as_json)
    with redirect_stdout(sys.stderr):
        score = command.evaluate(model, _source(str(data)), overrides, **options)
    show_score(score, as_json)


@app.command(epilog=common_keys("predict"))
def predict(
    model: ModelName,
    data: Annotated[str, typer.Option(help=SOURCE_HELP)],
    out: Annotated[str, typer.Option(metavar="FILE.jsonl", help="The file to write: each row with a `prediction`.")],
    overrides: Overrides = None,
    max_tokens: Annotated[
        int | None, typer.Option(help="The most tokens to generate. Default: 256, or more to fit the references.")
    ] = None,
    samples: Samples = 1,
    metric: Metrics = None,
    temperature: SamplesTemperature = None,
    top_p: Annotated[float, typer.Option(help=TOP_P_HELP)] = 1.0,
    stop: Stop = None,
    schema: SchemaFile = None,
    choices: Choices = None,
    tools: Tools = None,
    environment: Environment = None,
    agent: Agent = None,
    max_turns: MaxTurns = None,
    seed: SamplesSeed = 0,
    raw: Annotated[bool, typer.Option("--raw", help="Continue rows of plain text, even with a chat model.")] = False,
    overwrite: Overwrite = False,
    nproc: Nproc = None,
    template_args: TemplateArgs = None,
) -> None:
    """Generate, and if asked score, a model's replies to each row. Run the same command again to resume."""
    from treadle.evaluation.predictions import command

    command.predict(
        model,
        _source(data),
        out,
        _with_template_args(overrides, template_args),
        max_tokens=max_tokens,
        temperature=temperature,
        top_p=top_p,
        stop=stop or (),
        schema=schema,
        choices=choices,
        seed=seed,
        raw=raw,
        overwrite=overwrite,
        nproc=nproc,
        samples=samples,
        metrics=metric or (),
        tools=tools or (),
        environment=environment,
        agent=agent,
        max_turns=max_turns,
    )


@app.command()
def select(
    file: Annotated[
        str, typer.Argument(help="Scored samples from `predict` or `eval`, or an RL run's folder or its rollouts/.")
    ],
    out: Annotated[str, typer.Option(metavar="FILE.jsonl", help="The file of training data to write.")],
    best: Annotated[bool, typer.Option("--best", help="Keep each prompt's best reply, for `finetune`.")] = False,
    pairs: Annotated[bool, typer.Option("--pairs", help="Pair the best reply with the worst, for `dpo`.")] = False,
    metric: Annotated[str | None, typer.Option(help="The score to go by, if the samples have several.")] = None,
    min_score: Annotated[
        float | None, typer.Option(help="The lowest score that a kept or chosen reply may have.")
    ] = None,
    per_prompt: Annotated[int, typer.Option(help="The most replies, or pairs, to keep for one prompt.")] = 1,
    data: Annotated[
        str | None, typer.Option(help="Where the run's training data is now, if its rollouts lack their prompts.")
    ] = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Turn scored samples into training data: the best replies, or pairs of a better and a worse one."""
    from treadle.cli.scores import show_selection
    from treadle.evaluation.selection import command

    selection = command.select(
        file,
        out,
        best=best,
        pairs=pairs,
        metric=metric,
        min_score=min_score,
        per_prompt=per_prompt,
        data=None if data is None else _source(data),
        overwrite=overwrite,
    )
    show_selection(selection, pairs, as_json)


@app.command(epilog=common_keys("generate"))
def generate(
    model: ModelName,
    prompt: Annotated[str, typer.Option(help="A question for a chat model, or text to continue.")],
    overrides: Overrides = None,
    max_tokens: MaxTokens = 256,
    temperature: Temperature = 0.8,
    raw: Raw = False,
    seed: Seed = None,
    top_p: AdvisedTopP = None,
    schema: SchemaFile = None,
    choices: Choices = None,
    template_args: TemplateArgs = None,
    image: Images = None,
) -> None:
    """Print a chat model's reply to a prompt, or a base model's continuation of it."""
    from treadle.inference import chat

    reply = chat.generate(
        model,
        prompt,
        max_tokens=max_tokens,
        temperature=temperature,
        raw=raw,
        seed=seed,
        top_p=top_p,
        schema=schema,
        choices=choices,
        overrides=_with_template_args(overrides, template_args),
        images=image or [],
    )
    print(printable(reply))


@app.command(epilog=common_keys("serve"))
def serve(
    model: ModelName,
    overrides: Overrides = None,
    adapter: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=PATH", help="Also serve this adapter of the same base. Repeat it for several."),
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on. Any but loopback needs a key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="The port to listen on. 0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="TREADLE_API_KEY", help="The key that clients must send as a bearer token.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="The model's name for clients. Default: MODEL as given.")] = None,
    accept_weights: Annotated[
        bool, typer.Option("--accept-weights", help="Let a run that has the key replace the weights, for rl.engine.")
    ] = False,
    raw: Raw = False,
    template_args: TemplateArgs = None,
) -> None:
    """Serve a model over HTTP with OpenAI's API, and a page to chat with it."""
    from treadle.inference import serving

    overrides = _with_template_args(overrides, template_args)
    serving.serve(
        model,
        overrides,
        adapters=adapter or (),
        host=host,
        port=port,
        api_key=api_key,
        name=name,
        raw=raw,
        accept_weights=accept_weights,
    )


@app.command(epilog=common_keys("chat"))
def chat(
    model: ModelName,
    overrides: Overrides = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    max_tokens: MaxTokens = 512,
    temperature: Temperature = 0.8,
    raw: Raw = False,
    seed: Seed = None,
    top_p: AdvisedTopP = None,
    schema: SchemaFile = None,
    choices: Choices = None,
    template_args: TemplateArgs = None,
    image: Images = None,
) -> None:
    """Chat with a model in the terminal."""
    from treadle.cli.talk import talk
    from treadle.inference.chat import Chat

    talk(
        Chat(
            model,
            system=system,
            max_tokens=max_tokens,
            temperature=temperature,
            raw=raw,
            seed=seed,
            top_p=top_p,
            schema=schema,
            choices=choices,
            overrides=_with_template_args(overrides, template_args),
        ),
        image or [],
    )


@app.command()
def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Run folders, finished or not.")],
    out: Annotated[
        str | None,
        typer.Option(
            help="The file to write. Default: report.html, or for several runs comparison.html, "
            "in the first run's folder."
        ),
    ] = None,
) -> None:
    """Write an HTML report on a run, or one that compares several runs."""
    from treadle.report import write_report

    print(write_report(runs, out))


@app.command(epilog=common_keys("export"))
def export(
    model: ModelName,
    out: Annotated[str, typer.Option(help="The folder or file to write.")],
    overrides: ModelsAndOverrides = None,
    format: Annotated[
        str | None,
        typer.Option(help="hf for a Hugging Face folder, or gguf for llama.cpp. Default: by --out's ending."),
    ] = None,
    weights: Annotated[
        str | None, typer.Option(metavar="A,B", help="The weight of each adapter, when several are merged: 0.7,0.3.")
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(
            help="The type of the float weights. For hf: f32 (default), bf16 or f16. "
            "For gguf: f16 (default), q8_0, bf16, f32, or with llama-quantize on the PATH q4_k_m, q5_k_m or q6_k."
        ),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier export.")] = False,
    push: Annotated[
        str | None, typer.Option(metavar="REPO", help="Also upload it to this Hugging Face Hub repository.")
    ] = None,
    public: Annotated[
        bool, typer.Option("--public", help="Let --push create a public repository, or upload to one.")
    ] = False,
) -> None:
    """Export a model for other tools, with LoRA merged and ternary weights packed, or merge several adapters."""
    models, overrides = _models_and_overrides(model, overrides)
    try:
        numbers = None if weights is None else [float(each) for each in weights.split(",")]
    except ValueError:
        raise InputError(f"--weights takes numbers with commas between, such as 0.7,0.3, not {weights!r}.") from None
    format = format or ("gguf" if out.lower().endswith(".gguf") else "hf")
    from treadle.export.command import export_model

    export_model(
        models if models[1:] else model,
        format,
        out,
        dtype=dtype,
        overwrite=overwrite,
        overrides=overrides,
        push=push,
        public=public,
        weights=numbers,
    )


@app.command()
def convert(
    file: Annotated[str, typer.Argument(help="An axolotl or LLaMA-Factory config, in YAML or JSON.")],
    nproc: Annotated[
        int, typer.Option(help="The number of ranks the config was written for, which sets the global batch.")
    ] = 1,
) -> None:
    """Convert an axolotl or LLaMA-Factory config to a recipe, and list the keys that have no equivalent."""
    from treadle.cli.compat import convert

    converted = convert.convert(Path(file).expanduser(), nproc)
    typer.echo(converted.recipe.encode(), nl=False)  # recipes are UTF-8 in any locale
    print(printable(converted.notes), file=sys.stderr)


@app.command(epilog=common_keys("doctor"))
def doctor(
    model: Annotated[
        str | None, typer.Argument(help="A run, model folder or hub id, whose architecture the checks then use.")
    ] = None,
    overrides: Overrides = None,
    device: Annotated[str, typer.Option(help="The device to check: auto, cpu, cuda or mps.")] = "auto",
    nproc: Annotated[
        int | None, typer.Option(help="The number of ranks for the communication check. Default: one per GPU, or two.")
    ] = None,
    compile: Annotated[bool, typer.Option(help="Check the compiler too, which takes about a minute.")] = True,
    as_json: AsJson = False,
) -> None:
    """Check this machine: versions, devices, each fast path, a collective across ranks, and matmul speed."""
    from treadle.cli.views import show_check, show_machine
    from treadle.distributed.launchers import is_first_rank
    from treadle.planning.commands.doctor import devices, diagnose, versions

    shows_text = is_first_rank() and not as_json
    if shows_text:
        show_machine(versions(), devices())
    show = show_check if shows_text else lambda check: None
    found = diagnose(device, nproc=nproc, compile=compile, model=model, overrides=overrides, show=show)
    if as_json and is_first_rank():
        print(
            json.dumps(asdict(found) | {"checks": [check._asdict() for check in found.checks], "passed": found.passed})
        )
    raise typer.Exit(0 if found.passed else 1)


@app.command()
def recipes(
    name: Annotated[str | None, typer.Argument(help="The recipe to print.")] = None,
    schema: Annotated[bool, typer.Option("--schema", help="Print the JSON Schema of recipes, for an editor.")] = False,
) -> None:
    """List the bundled recipes, or print one."""
    from treadle.recipe.parsing import bundled_recipes

    texts = {name: path.read_text(encoding="utf-8") for name, path in bundled_recipes().items()}
    if schema:
        from treadle.recipe.json_schema import json_schema

        print(json_schema(), end="")
    elif name is None:
        for bundled, text in texts.items():
            print(f"{bundled:<18} {text.splitlines()[0].removeprefix('# ')}")
    elif name in texts:
        print(texts[name], end="")
    else:
        raise InputError(f"There is no bundled recipe {name}. There are: {', '.join(texts)}.")


def _models_and_overrides(first: str, words: list[str] | None) -> tuple[list[str], list[str]]:
    """Divide a command's arguments into models and `key=value` overrides. A model's folder may have = in its name."""
    more = [word for word in words or () if "=" not in word or os.path.exists(word)]  # noqa: PTH110
    return [first, *more], [word for word in words or () if word not in more]


def _with_template_args(overrides: list[str] | None, template_args: str | None) -> list[str]:
    return [*(overrides or ()), *([f"tokenizer.template_args={template_args}"] if template_args else [])]


def _source(text: str) -> Any:
    """Parse the value of `--data` in the same way as a data source in a recipe."""
    from treadle.recipe.parsing import parse_overrides

    return parse_overrides([f"data.valid={text}"])["data.valid"]


def _without_local_rank(arguments: list[str]) -> list[str]:
    """Remove `--local_rank` and its value from the command line.

    Launchers add this flag, sometimes before the command's name. They also set LOCAL_RANK, which treadle reads instead.
    """
    flags = [argument.replace("_", "-").partition("=")[0] == "--local-rank" for argument in arguments]
    is_value = [False, *(flag and "=" not in argument for flag, argument in zip(flags, arguments, strict=True))]
    return [argument for argument, *dropped in zip(arguments, flags, is_value, strict=False) if not any(dropped)]


def main(arguments: list[str] | None = None) -> None:
    """Run the command line, and print expected errors as a message without a traceback."""
    try:
        app(_without_local_rank(sys.argv[1:] if arguments is None else arguments), prog_name="treadle")
    except TreadleError as error:
        print(printable(f"Error: {error}"), file=sys.stderr)
        sys.exit(error.exit_code)
    except OSError as error:
        if not (remedy := DISK_REMEDIES.get(error.errno)):
            raise
        print(printable(f"Error: {error.filename or 'A file'}: {error.strerror}. {remedy}"), file=sys.stderr)
        sys.exit(1)
