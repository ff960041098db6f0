import os

import pytest
import torch

from treadle import hardware

ON = "expandable_segments:True"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("torch_reports_settings", [True, False])
@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({}, [ON]),
        ({"PYTORCH_ALLOC_CONF": "max_split_size_mb:64,"}, [f"max_split_size_mb:64,{ON}"]),
        (
            {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:32", "PYTORCH_ALLOC_CONF": "max_split_size_mb:64"},
            [f"max_split_size_mb:32,{ON}"],
        ),
        ({"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"}, []),
        ({"PYTORCH_ALLOC_CONF": "backend: cudaMallocAsync"}, []),
    ],
)
def test_cuda_gets_expandable_segments_unless_the_user_chose(environ, expected, torch_reports_settings, monkeypatch):
    calls, apply = [], torch._C._accelerator_setAllocatorSettings
    others = {name: value for name, value in os.environ.items() if not name.endswith("ALLOC_CONF")}
    monkeypatch.setattr(os, "environ", others | environ)
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", calls.append)
    monkeypatch.setattr(
        torch._C, "_accelerator_getAllocatorSettings", lambda: next(iter(environ.values()), ""), raising=False
    )
    if not torch_reports_settings:
        monkeypatch.delattr(torch._C, "_accelerator_getAllocatorSettings")
    hardware.tune_allocator(torch.device("cuda"))
    assert calls == expected
    for settings in calls if not torch.cuda.is_available() else ():  # a real GPU's settings stay as they are
        apply(settings)
