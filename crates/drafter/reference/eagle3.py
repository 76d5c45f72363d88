"""EAGLE-3's training step in plain PyTorch, as a reference for the trainer's results and speed.

It shares no structure with the trainer: documents are not packed, every position is computed and then masked,
gradients come from autograd, and the rotary angles from `transformers`.

    python eagle3.py fixtures ../tests/fixtures/reference  # the cases that `cargo test` reads
    python eagle3.py serve smol cpu FOLDER                 # for `cargo bench`: a step for each line read

A case is a folder with `target/`, `drafter/` and `batch.safetensors`.
"""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional as F
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

STEPS = 3
LEARNING_RATE = 0.01
Tensors = dict[str, Tensor]
Config = dict[str, Any]
Loss = Callable[[Tensor, Tensor], Tensor]


@dataclass
class Documents:
    """Documents of one length."""

    ids: Tensor  # [batch, T]
    mask: Tensor  # [batch, T]
    states: Tensor  # [batch, T, 4, H]


def cross_entropy(logits: Tensor, teacher: Tensor) -> Tensor:
    return F.cross_entropy(logits, teacher, reduction="none")


def lk(logits: Tensor, teacher: Tensor) -> Tensor:
    """The hybrid LK loss, with eta = 3."""
    divergence = F.kl_div(logits.log_softmax(-1), teacher, reduction="none").sum(-1)
    variation = (logits.softmax(-1) - teacher).abs().sum(-1) / 2
    blend = torch.exp(-3 * (1 - variation.detach()))
    return torch.lerp(variation, divergence, blend)


class Drafter:
    def __init__(self, config: Config, device: str, loss: Loss = cross_entropy) -> None:
        self.config, self.device, self.loss = config, device, loss
        hidden, inner, dim = config["hidden_size"], config["intermediate_size"], config["head_dim"]
        queries, keys = config["num_attention_heads"] * dim, config["num_key_value_heads"] * dim
        vocabulary, drafted = config["vocab_size"], config["draft_vocab_size"]
        shapes: dict[str, tuple[int, ...]] = {
            "fc": (hidden, 3 * hidden),
            "midlayer.input_layernorm": (hidden,),
            "midlayer.hidden_norm": (hidden,),
            "midlayer.self_attn.q_proj": (queries, 2 * hidden),
            "midlayer.self_attn.k_proj": (keys, 2 * hidden),
            "midlayer.self_attn.v_proj": (keys, 2 * hidden),
            "midlayer.self_attn.o_proj": (hidden, queries),
            "midlayer.post_attention_layernorm": (hidden,),
            "midlayer.mlp.gate_proj": (inner, hidden),
            "midlayer.mlp.up_proj": (inner, hidden),
            "midlayer.mlp.down_proj": (hidden, inner),
            "norm": (hidden,),
            "lm_head": (drafted, hidden),
        }
        if config.get("norm_before_fc"):
            shapes["input_norm"] = (3 * hidden,)
        if config.get("fc_norm"):
            shapes |= {f"fc_norm.{tap}": (hidden,) for tap in range(3)}
        self.weights = {
            f"{name}.weight": self.random(shape).requires_grad_() for name, shape in shapes.items()
        }
        self.target = {
            "model.embed_tokens.weight": self.random((vocabulary, hidden)).bfloat16(),
            "model.norm.weight": self.random((hidden,)).bfloat16(),
            "lm_head.weight": self.random((vocabulary, hidden)).bfloat16(),
        }
        self.vocabulary = torch.randperm(vocabulary)[:drafted].sort().values
        self.dtype = torch.float32 if device == "cpu" else torch.bfloat16
        self.teacher_head = self.target["lm_head.weight"][self.vocabulary].to(self.dtype)
        self.rotary = LlamaRotaryEmbedding(LlamaConfig(**json.loads(json.dumps(config)))).to(device)
        groups = [
            {"params": [w for w in self.weights.values() if w.dim() == rank], "weight_decay": decay}
            for rank, decay in [(1, 0.0), (2, 0.1)]
        ]
        self.optimiser = torch.optim.AdamW(groups, LEARNING_RATE, betas=(0.9, 0.95), fused=True)

    def random(self, shape: tuple[int, ...]) -> Tensor:
        noise = torch.randn(shape, device=self.device)
        return 1 + 0.2 * noise if len(shape) == 1 else 1.5 * noise / shape[1] ** 0.5

    def linear(self, name: str, x: Tensor) -> Tensor:
        return F.linear(x, self.weights[f"{name}.weight"])

    def norm(self, name: str, x: Tensor) -> Tensor:
        weight = self.weights[f"{name}.weight"].to(x.dtype)
        return F.rms_norm(x, x.shape[-1:], weight, self.config["rms_norm_eps"])

    def attend(self, joined: Tensor, cache: list[tuple[Tensor, Tensor]]) -> Tensor:
        (batch, length, _), step, dim = joined.shape, len(cache), self.config["head_dim"]
        q, k, v = (
            self.linear(f"midlayer.self_attn.{name}_proj", joined)
            .view(batch, length, -1, dim)
            .transpose(1, 2)
            for name in "qkv"
        )
        rows = torch.arange(length, device=self.device)
        q, k = apply_rotary_pos_emb(q, k, *self.rotary(q, rows[None] + step))
        group = q.shape[1] // k.shape[1]
        cache.append((k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)))

        q = q * dim**-0.5
        distance = rows[:, None] - rows[None, :]
        hidden = (distance < 0) | (distance + step >= self.config.get("sliding_window", length + STEPS))
        scores = [(q @ cache[0][0].transpose(2, 3)).masked_fill(hidden, -torch.inf)]
        scores += [(q * keys).sum(-1, keepdim=True) for keys, _ in cache[1:]]
        weights = torch.cat(scores, -1).softmax(-1)
        out = weights[..., :length] @ cache[0][1]
        for earlier, (_, values) in enumerate(cache[1:]):
            out = out + weights[..., length + earlier, None] * values
        return self.linear("midlayer.self_attn.o_proj", out.transpose(1, 2).flatten(2))

    def summed_loss(self, documents: Documents) -> Tensor:
        def ahead(x: Tensor, places: int) -> Tensor:
            return torch.cat([x[:, places:], torch.zeros_like(x[:, :places])], 1)

        states, flags = documents.states.to(self.dtype), self.config
        with torch.no_grad():
            weight = self.target["model.norm.weight"].to(self.dtype)
            final = F.rms_norm(states[:, :, 3], weight.shape, weight, flags["rms_norm_eps"])
            teacher = F.linear(final, self.teacher_head).softmax(-1)

        taps = list(states[:, :, :3].unbind(2))
        if flags.get("fc_norm"):
            taps = [self.norm(f"fc_norm.{index}", tap) for index, tap in enumerate(taps)]
        feature = torch.cat(taps, -1)
        feature = self.linear(
            "fc", self.norm("input_norm", feature) if flags.get("norm_before_fc") else feature
        )

        cache: list[tuple[Tensor, Tensor]] = []
        total, counts = torch.zeros((), device=self.device), ahead(documents.mask, 1)
        for step in range(STEPS):
            embedding = self.target["model.embed_tokens.weight"][ahead(documents.ids, 1 + step)].to(
                self.dtype
            )
            normed = self.norm("midlayer.hidden_norm", feature)
            joined = torch.cat([self.norm("midlayer.input_layernorm", embedding), normed], -1)
            stream = (normed if flags.get("norm_before_residual") else feature) + self.attend(joined, cache)
            x = self.norm("midlayer.post_attention_layernorm", stream)
            x = F.silu(self.linear("midlayer.mlp.gate_proj", x)) * self.linear("midlayer.mlp.up_proj", x)
            feature = stream + self.linear("midlayer.mlp.down_proj", x)
            output = self.norm("norm", feature)
            if flags.get("norm_output"):
                feature = output

            logits, wanted = self.linear("lm_head", output), ahead(teacher, 1 + step)
            losses = self.loss(logits.flatten(0, 1), wanted.flatten(0, 1))
            # The model must have chosen every token that the chain reads, and the one that it guesses.
            counts = counts * ahead(documents.mask, 2 + step)
            total = total + 0.8**step * (losses * counts.flatten()).sum()
        return total

    def backward(self, batch: list[Documents]) -> float:
        self.optimiser.zero_grad()
        with torch.autocast(self.device, torch.bfloat16, enabled=self.device != "cpu"):
            total = torch.stack([self.summed_loss(documents) for documents in batch]).sum()
        loss = total / sum((each.mask[:, 1:-1] * each.mask[:, 2:]).sum() for each in batch)
        loss.backward()
        return float(loss.detach())

    def update(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.weights.values(), 0.5)
        self.optimiser.step()

    def documents(self, masks: list[list[int]]) -> Documents:
        mask = torch.tensor(masks, device=self.device)
        ids = torch.randint(self.config["vocab_size"], mask.shape, device=self.device)
        states = torch.randn(*mask.shape, 4, self.config["hidden_size"], device=self.device)
        return Documents(ids, mask, states.bfloat16())

    def save_case(self, folder: Path, batch: list[Documents], in_speculators_format: bool = False) -> None:
        config = self.config | {"architectures": ["LlamaForCausalLMEagle3"]}
        weights = {name: weight.detach() for name, weight in self.weights.items()}
        if config["draft_vocab_size"] < config["vocab_size"]:
            weights["d2t"] = self.vocabulary - torch.arange(len(self.vocabulary))
        if in_speculators_format:
            outer = {
                name: value for name, value in self.config.items() if name.startswith(("norm_", "draft_"))
            }
            layer = {name: value for name, value in self.config.items() if name not in outer}
            config = outer | {"speculators_model_type": "eagle3", "transformer_layer_config": layer}
            weights = {name.replace("midlayer", "layers.0"): weight for name, weight in weights.items()}
        target = {name: self.config[name] for name in ("hidden_size", "vocab_size", "rms_norm_eps")}
        parts = [("drafter", config, weights), ("target", target | {"num_hidden_layers": 7}, self.target)]
        for name, settings, tensors in parts:
            (folder / name).mkdir(parents=True, exist_ok=True)
            (folder / name / "config.json").write_text(json.dumps(settings, indent=1) + "\n")
            save_file(tensors, folder / name / "model.safetensors")
        rows = [row for each in batch for row in zip(each.ids, each.mask, each.states, strict=True)]
        tensors = {
            f"{name}.{index}": tensor.clone()
            for index, row in enumerate(rows)
            for name, tensor in zip(("ids", "mask", "states"), row, strict=True)
        }
        save_file(tensors, folder / "batch.safetensors")


def llama(hidden: int, inner: int, heads: tuple[int, int, int], vocabularies: tuple[int, int]) -> Config:
    return {
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": hidden,
        "intermediate_size": inner,
        **dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True)),
        **dict(zip(("vocab_size", "draft_vocab_size"), vocabularies, strict=True)),
        "rms_norm_eps": 1e-5,
        "rope_theta": 100.0,
        "max_position_embeddings": 256,
    }


def write_fixtures(folder: Path) -> None:
    scaled = {"factor": 4.0, "original_max_position_embeddings": 64}
    llama3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    norms = {"norm_before_residual": True, "norm_before_fc": True, "norm_output": True}
    window = {"sliding_window": 20, "layer_types": ["sliding_attention"]}
    cases: dict[str, Config] = {
        "plain": {},
        "speculators": norms | window,
        "yarn": {"fc_norm": True, "rope_scaling": scaled | {"rope_type": "yarn", "beta_fast": 4.0}},
        "llama3": {"num_key_value_heads": 4, "draft_vocab_size": 44, "rope_scaling": scaled | llama3},
        "eagle3.1-lk": {"fc_norm": True, "norm_output": True} | window,
    }
    # The first spans two blocks of queries and has a gap, as recovery leaves. The second has one guess.
    masks = [[0] * 9 + [1] * 40 + [0] * 2 + [1] * 39, [0] * 4 + [1] * 2, [1] * 7 + [0] * 2]
    for name, changes in cases.items():
        torch.manual_seed(0)
        drafter = Drafter(
            llama(8, 10, (4, 2, 6), (44, 36)) | changes, "cpu", lk if name.endswith("-lk") else cross_entropy
        )
        batch = [drafter.documents([mask]) for mask in masks]
        drafter.save_case(folder / name, batch, in_speculators_format=name == "speculators")
        losses = [drafter.backward(batch)]
        expected = {name: torch.clone(weight.grad) for name, weight in drafter.weights.items()}
        for _ in range(4):
            drafter.update()
            losses.append(drafter.backward(batch))
        save_file(expected | {"losses": torch.tensor(losses)}, folder / name / "expected.safetensors")


def serve(size: str, device: str, folder: Path) -> None:
    config, count, length = {
        "smol": (llama(576, 1536, (9, 9, 64), (8192, 4096)), 2, 256),
        "kimi": (llama(7168, 18432, (64, 64, 128), (32768, 32000)), 1, 2048),
    }[size]
    torch.manual_seed(0)
    drafter = Drafter(config, device)
    # Every token counts, so the trainer has nothing to skip.
    batch = [drafter.documents([[1] * length] * count)]
    drafter.save_case(folder, batch)
    print("ready", flush=True)
    for _ in sys.stdin:
        start = time.perf_counter()
        loss = drafter.backward(batch)
        drafter.update()
        if device != "cpu":
            torch.cuda.synchronize()
        print(time.perf_counter() - start, loss, flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["fixtures", folder]:
            write_fixtures(Path(folder))
        case ["serve", size, device, folder]:
            serve(size, device, Path(folder))
        case _:
            sys.exit(__doc__)
