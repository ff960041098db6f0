"""Runs `treadle train` on the null GPU, at full size, and reports what its steps did.

Each line of stdin is a case in JSON, and each line of stdout its trace. Only what needs values is replaced, and
docs/gpu.md lists each replacement with the check that covers it on a real GPU.
"""

import gc
import json
import os
import sys
import tempfile
import threading
import traceback
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch._inductor.async_compile import AsyncCompile
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoConfig

import treadle
from benchmarks.harness.seeing_models import write_without_weights
from tests.model.cuda.traced import cudnn, decoding, towers
from tests.model.cuda.traced.counters import COUNTED, COUNTS
from tests.support import helpers, seeing
from treadle import hardware
from treadle.backends.ddp import Ddp
from treadle.backends.fsdp import Fsdp
from treadle.distributed import joining, supervisor
from treadle.distributed.ranks import Ranks
from treadle.inference.engine import Engine
from treadle.inference.engine.remote import RemoteServer
from treadle.methods.context import rollouts
from treadle.model import assembly, device_check
from treadle.model.attention import packed as attention
from treadle.model.cuda.graphs import Recorder
from treadle.model.decoding import cache_check
from treadle.model.loading.by_block import BlockLoader
from treadle.model.parallel import expert_parallel
from treadle.model.quantization import four_bit, int8
from treadle.planning.memory.calibration import calibration_flops
from treadle.planning.memory.formulas import RUNTIME_BYTES
from treadle.planning.sizing import keys as sizing_keys
from treadle.training import driver, starting_model

GIB = 1 << 30


class Traced(Exception):
    """Ends a run before it saves a model that has no values."""


class Twins(Ranks):
    """Rank 0 of a job in which every rank does as this one."""

    def gather(self, value):
        return [value] * self.world_size

    def from_main(self, work):
        return work()

    def _reduce(self, values, operation):
        return [value * (self.world_size if operation == "SUM" else 1) for value in values]


def blank_model(path, config, dtype, *_, by_block):
    return decoding.blank_weights(config, dtype), None


@contextmanager
def twins(size, group_sizes):
    if size > 1:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    try:
        yield Twins(0, size, size, None, None, *group_sizes), torch.device("cuda", 0)
    finally:
        if size > 1:
            dist.destroy_process_group()


def even_counts(sent, group, pairs):
    """As from a router that is in balance."""
    sent.tolist()
    return [[len(share) for share in torch.arange(pairs).tensor_split(group.size())]] * 2


def blank_answer(server, path, body, seconds=None):
    """As from a server whose every token is 0 and certain, as those of the null GPU are."""
    tokens = 1 if body and body.get("stop_token_ids") else (body or {}).get("max_tokens", 0)
    choice = {"token_ids": [0] * tokens, "logprobs": {"token_logprobs": [0.0] * tokens}}
    listed = {"id": "base", "owned_by": "treadle", "accepts_weights": True}
    return json.dumps({"data": [listed], "version": "1", "choices": [choice]})


def blank_four_bits(weight):
    """What bitsandbytes would allocate."""
    packed, scales = (weight.new_empty(weight.numel() // each, dtype=torch.uint8) for each in (2, 63))
    return packed, SimpleNamespace(shape=weight.shape, scales=scales)


def write_pictures(folder, family, count):
    """Each row has a picture of its own, so no step finds any in the cache."""
    write_without_weights(folder / "model", family)
    (folder / "model/model.safetensors").touch()
    for number in range(count):
        seeing.picture(number, (512, 512)).save(folder / f"{number}.png")
    rows = [{"image": f"{number}.png", "question": "Read it.", "answer": "a" * 180} for number in range(count)]
    return helpers.write_jsonl(folder / "data.jsonl", rows)


def write_inputs(folder, config, ragged, tokens, settings):
    if "processor" in config:
        return write_pictures(folder, config, tokens // 200)
    AutoConfig.for_model(**config).save_pretrained(folder / "model")
    helpers.make_tokenizer().save_pretrained(folder / "model")
    (folder / "model/model.safetensors").touch()
    if not ragged:
        (folder / "data.txt").write_text("布" * tokens)
        return folder / "data.txt"
    rows = [{"question": str(number), "answer": "布" * (20 + number * 37 % 600)} for number in range(tokens // 300)]
    if "rl.rewards" in settings or "rl.environment" in settings or "distill.on_policy" in settings:
        rows = [{"prompt": row["question"] + row["answer"]} for row in rows]
    if "classify.kind" in settings:
        rows = [{"text": row["question"] + row["answer"], "label": len(row["answer"]) % 3} for row in rows]
    if "preference.loss" in settings or "reward.center" in settings:
        rows = [
            {"prompt": row["question"] + row["answer"], "chosen": row["answer"], "rejected": "a" + row["answer"]}
            for row in rows
        ]
    return helpers.write_jsonl(folder / "data.jsonl", rows)


def trace(
    patch,
    folder,
    config,
    settings,
    gib=80,
    capacity_gib=None,
    ranks=1,
    ragged=False,
    steps=2,
    build=False,
    drawing=None,
    replies=(),
    recipe="finetune",
    is_launched=False,
    around_steps=lambda steps: steps,
):
    """`gib` is what the plan is told. `build` has Triton build each kernel, and the self-check run.
    `drawing` changes how validation's replies are sampled. `is_launched` is for a rank that has real peers.
    `replies` are the sizes of batch at which the run's engine decodes after the last step."""
    engines, events = [], Counter()
    found = {"steps": [], "passes": [], "attention": [], "syncs_before_rewriting": []}
    cudnn.SHAPES.clear()

    def noted_attention(q, k, v, bounds, *how, attend=attention._attention):
        if q.is_cuda and len(found["attention"]) < 64:
            found["attention"].append({"size": q.shape[-1], "shares": bool(bounds.sharing), "tokens": len(k)})
        return attend(q, k, v, bounds, *how)

    def noted_rewrite(backend, change, rewrite=Fsdp.rewrite):
        before = COUNTS[0]
        rewrite(backend, lambda shards: (found["syncs_before_rewriting"].append(COUNTS[0] - before), change(shards)))

    def noting(name, function):
        return lambda *arguments, **options: events.update([name]) or function(*arguments, **options)

    def counted_pass(engine, spans, take=Engine._pass):
        before, cache, earlier, engines[:] = list(COUNTS), engine._cache, events.copy(), [weakref.proxy(engine)]
        for sequence, _ in spans:
            sequence.request = replace(sequence.request, **drawing or {})
        tokens = take(engine, spans)
        found["passes"].append({name: now - then for name, now, then in zip(COUNTED, COUNTS, before, strict=True)})
        found["passes"][-1] |= {
            "sequences": len(spans),
            "cache": sum(each.nbytes for each in cache.pools + cache.states),
            "recordings": events["recordings"] - earlier["recordings"],
            "gathers": events["gathers"] - earlier["gathers"],
        }
        return tokens

    def counting(*arguments, steps_of=driver.train_steps, **options):
        before, passes = list(COUNTS), len(found["passes"])
        for number, step in enumerate(around_steps(steps_of(*arguments, **options)), 1):
            found["steps"].append({name: now - then for name, now, then in zip(COUNTED, COUNTS, before, strict=True)})
            found["steps"][-1]["graphs"] = torch._dynamo.utils.counters["stats"]["unique_graphs"]
            found["steps"][-1]["passes"], passes = len(found["passes"]) - passes, len(found["passes"])
            found["steps"][-1] |= {name: events.pop(name, 0) for name in ("recordings", "gathers")}
            if number == steps:
                found["decoding"] = decoding.counted_steps(engines[0], replies) if replies else []
                raise Traced
            yield step
            before = list(COUNTS)

    def planned(plan, *arguments, build_learner=starting_model.build):
        found.update(setup=plan.summary(), planned=plan.memory_by_part, fits=plan.fits)
        found.update(parameters=plan.footprint.parameters, rows=plan.workload.total_rows, seq_len=plan.models.seq_len)
        found["planned_cache"] = plan.sampling_memory and plan.sampling_memory.cache
        # What the plan says does not fit is traced on a device that is large enough.
        room = (capacity_gib or gib) * GIB - RUNTIME_BYTES["cuda"] if plan.fits or capacity_gib else 512 * GIB
        os.environ["NULL_GPU_MIB"] = str(int(room) >> 20)
        learner = build_learner(plan, *arguments)
        if isinstance(learner.backend, Ddp) and not is_launched:  # the fake process group's reduction returns nothing
            learner.backend.model.register_comm_hook(None, noop_hook)
        found["devices"] = sorted({str(tensor.device) for tensor in learner.backend.model.state_dict().values()})
        return learner

    def calibrating(job, plan, *arguments, calibrate=starting_model.calibrated_start):
        flops_before = sum(COUNTS[1:5])
        start = calibrate(job, plan, *arguments)
        if start:
            found["calibration"] = {"planned": plan.calibration_memory.device - RUNTIME_BYTES["cuda"]}
            found["calibration"] |= {
                "peak": torch.cuda.max_memory_allocated(),
                "flops": sum(COUNTS[1:5]) - flops_before,
            }
            found["calibration"] |= {"planned_flops": calibration_flops(plan.footprint, plan.calibration_tokens)}
            found["calibration"] |= {"left_over": torch.cuda.memory_allocated()}
            torch.cuda.reset_peak_memory_stats()
        return start

    patch.setattr(driver, "train_steps", counting)
    patch.setattr(starting_model, "calibrated_start", calibrating)
    patch.setattr(BlockLoader, "_load_without", lambda self, _: blank_model(*self._arguments, by_block=False)[0])
    # The null GPU has no cuSOLVER. Each of these allocates its result, as the real one does.
    patch.setattr(torch.linalg, "cholesky", lambda matrix, upper=False: matrix.clone())
    patch.setattr(torch, "cholesky_inverse", lambda factor: factor.clone())
    patch.setattr(torch, "cholesky_solve", lambda sides, factor: (factor.clone(), sides.clone())[1])
    patch.setattr(starting_model, "build", planned)
    patch.setattr(int8, "product_error", lambda device, error=int8.product_error: 0 * error(device))
    patch.setattr(Engine, "_pass", counted_pass)
    patch.setattr(Recorder, "record", noting("recordings", Recorder.record))
    patch.setattr(_fsdp_param_group, "foreach_all_gather", noting("gathers", _fsdp_param_group.foreach_all_gather))
    patch.setattr(rollouts, "takes_cache", lambda *how: found.update(cache_check=cache_check._difference(*how)) or True)
    patch.setattr(RemoteServer, "_ask", blank_answer)
    patch.setattr(Fsdp, "rewrite", noted_rewrite)
    if not is_launched:
        patch.setattr(joining, "joined", lambda device, needs_group, *group_sizes: twins(ranks, group_sizes))
    if settings.get("train.compile_regions") is False:  # or the compiler would trace the note too
        patch.setattr(attention, "_attention", noted_attention)
    if "processor" in config:
        towers.keep_sizes_on_the_host(patch)
    patch.setattr(expert_parallel, "exchanged_counts", even_counts)
    patch.setattr(four_bit, "quantized", blank_four_bits)
    patch.setattr(four_bit, "dequantized", lambda stored, state: stored.new_empty(state.shape))
    patch.setattr(hardware, "memory_bytes", lambda *_: gib * GIB)
    patch.setattr(hardware, "total_host_memory", lambda: 2048 * GIB)
    patch.setattr(assembly, "_pretrained", blank_model)
    if recipe == "ternarize":
        decoding.blank_saved_weights(patch)
    patch.setattr(
        "treadle.training.hooks.each_step.RequireLearning.__call__", lambda *_: None
    )  # every number reads as 0
    # DDP reads back from the device what the other ranks say of their parameters, and in which order to reduce them.
    patch.setattr("torch.nn.parallel.distributed._verify_param_shape_across_processes", lambda *_: None)
    patch.setattr(dist.Reducer, "_rebuild_buckets", lambda _: False)
    if build:
        patch.setattr(device_check, "_difference", lambda *_, **__: None)
    else:
        patch.setattr(device_check, "unsupported_reason", lambda *_, **__: None)
        patch.setattr(AsyncCompile, "triton", lambda *_, **__: SimpleNamespace(run=lambda *_, **__: None))
    usual = {"data.seq_len": 2048, "train.global_batch": 16, "train.steps": 100}
    if recipe == "pretrain":  # It sizes itself, as if the data had no end.
        patch.setattr(sizing_keys, "_measured", lambda *_: sizing_keys.DataSize())
        patch.setattr(sizing_keys, "training_characters", lambda data, sources, enough: enough)
    else:
        settings = usual | settings
    (inputs := folder / os.environ.get("RANK", "0")).mkdir()
    data = write_inputs(
        inputs,
        config,
        ragged,
        3 * (usual | settings)["data.seq_len"] * (usual | settings)["train.global_batch"],
        settings,
    )
    common = {"model.path": inputs / "model", "data.train": data, "data.valid": data, "output": folder / "run"}
    if recipe == "pretrain":  # The tokenizer has only as many tokens as the text supports.
        data.write_text(" ".join(map(str, range(200_000))))
        common |= {"model.path": None, "tokenizer.keep_size": True}
    common |= (
        {"lora.train_tokens": []} if settings.get("lora", recipe == "finetune") else {}
    )  # these models have no stop token
    common |= {
        "eval.at_start": True,
        "eval.batches": 1,
        "train.device": "cuda",
        "log.to": [],
        "data.cache": folder / "cache",
    }
    with pytest.raises(Traced):
        treadle.train(treadle.Recipe.load(recipe, common | settings))
    found["threads"] = [each.name for each in threading.enumerate() if not each.daemon]
    found["graph_breaks"] = list(torch._dynamo.utils.counters["graph_break"])
    found |= {"cudnn_shapes": sorted(cudnn.SHAPES), "reserved": torch.cuda.max_memory_reserved()}
    return found | {"peak": torch.cuda.max_memory_allocated(), "log": (folder / "run/train-rank0.log").read_text()}


def trace_saved(patch, folder, config, settings, replies):
    os.environ["NULL_GPU_MIB"] = str(80 << 10)
    model = decoding.saved_adapter(patch, folder, config, [f"{key}={value}" for key, value in settings.items()])
    return {"decoding": decoding.counted_steps(model.engine, replies)}


def as_a_rank(folder, case):
    cudnn.replace_kernels()
    with pytest.MonkeyPatch.context() as patch:
        return trace(patch, folder, is_launched=True, **case)


def in_this_process(folder, case):
    torch.cuda.init()
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    while gc.collect():
        pass
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    left_over = torch.cuda.memory_allocated()
    with pytest.MonkeyPatch.context() as patch:
        return (trace_saved if case.pop("is_saved", False) else trace)(patch, folder, **case) | {"left_over": left_over}


def main():
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    cudnn.replace_kernels()
    for line in sys.stdin:
        case = json.loads(line)
        with tempfile.TemporaryDirectory() as folder:
            try:
                if nproc := case.pop("nproc", None):
                    result = supervisor.on_ranks(partial(as_a_rank, Path(folder), case), nproc) | {"left_over": 0}
                else:
                    result = in_this_process(Path(folder), case)
            except Exception:
                result = {"error": traceback.format_exc(limit=-8)}
        print(json.dumps(result), file=results, flush=True)


if __name__ == "__main__":
    from tests.model.cuda.traced import tracer

    tracer.main()
