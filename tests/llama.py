"""The default model, written plainly in NumPy, to compare the engine with."""

import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer


def read_bf16_weights(path):
    data = np.memmap(path, mode="r")
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    header = json.loads(data[8:start].tobytes())
    header.pop("__metadata__", None)
    weights = {}
    for name, tensor in header.items():
        begin, end = tensor["data_offsets"]
        high_halves = np.asarray(data[start + begin : start + end]).view("<u2").astype("<u4")
        weights[name] = (high_halves << 16).view("<f4").reshape(tensor["shape"])
    return weights


def log_softmax(scores):
    shifted = scores - scores.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


class Llama:
    def __init__(self, model):
        self.config = json.loads(Path(hf_hub_download(model, "config.json")).read_text())
        self.tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json")).compile()
        self.weights = read_bf16_weights(hf_hub_download(model, "model.safetensors"))

    def logprobs(self, ids):
        """The distribution after each of the ids, as `[id, vocabulary]`."""
        state = self.weights["model.embed_tokens.weight"][ids]
        for layer in range(self.config["num_hidden_layers"]):
            block = f"model.layers.{layer}"
            state = state + self.attend(f"{block}.self_attn", self.norm(f"{block}.input_layernorm", state))
            state = state + self.mlp(f"{block}.mlp", self.norm(f"{block}.post_attention_layernorm", state))
        return log_softmax(self.linear("model.embed_tokens", self.norm("model.norm", state)))

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"].T

    def norm(self, name, x):
        root = np.sqrt((x * x).mean(axis=-1, keepdims=True) + self.config["rms_norm_eps"])
        return x / root * self.weights[f"{name}.weight"]

    def mlp(self, name, x):
        gate = self.linear(f"{name}.gate_proj", x)
        silu = gate * (1 + np.tanh(gate / 2)) / 2
        return self.linear(f"{name}.down_proj", silu * self.linear(f"{name}.up_proj", x))

    def attend(self, name, x):
        queries = self.rotate(self.heads(f"{name}.q_proj", x))
        keys = self.rotate(self.heads(f"{name}.k_proj", x))
        scores = queries @ keys.swapaxes(1, 2) / keys.shape[-1] ** 0.5
        causal = np.where(np.tri(len(x), dtype=bool), scores, -np.inf)
        attended = np.exp(log_softmax(causal)) @ self.heads(f"{name}.v_proj", x)
        return self.linear(f"{name}.o_proj", attended.swapaxes(0, 1).reshape(x.shape))

    def heads(self, name, x):
        """A projection as `[query head, position, size]`, with shared heads repeated."""
        count = self.config["num_attention_heads"]
        heads = self.linear(name, x).reshape(len(x), -1, x.shape[-1] // count).swapaxes(0, 1)
        return heads.repeat(count // len(heads), axis=0)

    def rotate(self, heads):
        _, length, size = heads.shape
        frequencies = self.config["rope_theta"] ** (-np.arange(0, size, 2) / size)
        angles = np.outer(np.arange(length), frequencies).astype(np.float32)
        low, high = np.split(heads, 2, axis=-1)
        cos = np.cos(angles)
        sin = np.sin(angles)
        return np.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)
