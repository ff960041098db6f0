"""Architectures to train from scratch. Each is a transformers configuration, so the result opens everywhere."""

from typing import Any

_GPT = {
    "model_type": "gpt2",
    "n_positions": 1024,
    "activation_function": "gelu_pytorch_tanh",  # GPT-2's own function, in one kernel
    "attn_pdrop": 0.0,
    "embd_pdrop": 0.0,
    "resid_pdrop": 0.0,
}
_LLAMA = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500_000.0},
}

PRESETS: dict[str, dict[str, Any]] = {
    "auto": {"model_type": "qwen3"},  # Llama with norms on queries and keys. Its sizes are chosen into `model.config`.
    "tiny": {
        "model_type": "llama",
        "vocab_size": 1024,
        "hidden_size": 128,
        "intermediate_size": 384,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "max_position_embeddings": 128,
        "tie_word_embeddings": True,
    },
    "gpt-124m": _GPT | {"vocab_size": 50_304, "n_embd": 768, "n_layer": 12, "n_head": 12},
    "gpt-300m": _GPT | {"vocab_size": 32_000, "n_embd": 1024, "n_layer": 21, "n_head": 16},
    "llama-1b": _LLAMA
    | {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "max_position_embeddings": 2048,
        "tie_word_embeddings": True,
    },
    "llama-8b": _LLAMA
    | {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32, "max_position_embeddings": 8192},
}
