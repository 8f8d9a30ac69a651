"""What the engine's own models share: their module names, fused weights, and way of being called.

Matrices are `[out, in]`, stacked as q, k, v and as gate, up (_torch/modules/linear.py, 00bbf71e). Rope turns each
column with the one half a head away (_torch/models/modeling_qwen3.py, 034c3f0a). The logits are float32, for each
sequence's last token unless all are asked for (_torch/modules/logits_processor.py, 0d4c7ac8).
"""

import importlib

import torch
from tensorrt_llm._torch.attention import attend
from torch import nn
from torch.nn.functional import layer_norm, silu

FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def head_size(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


class RMSNorm(nn.Module):
    def __init__(self, size, config):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.empty(size)), config.rms_norm_eps

    def forward(self, x):
        wide = x.float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)).to(x.dtype) * self.weight


class LayerNormPlus1(nn.LayerNorm):
    """It keeps the checkpoint's gains, and adds 1 at each step (_torch/models/modeling_nemotron.py, 323a8f8b)."""

    def forward(self, x):
        return layer_norm(x, self.normalized_shape, self.weight + 1, self.bias, self.eps)


def norm(config):
    if config.model_type == "nemotron":
        return LayerNormPlus1(config.hidden_size, config.norm_eps)
    return RMSNorm(config.hidden_size, config)


class Attention(nn.Module):
    def __init__(self, config, layer):
        super().__init__()
        self.layer, self.size = layer, head_size(config)
        self.heads = (config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads)
        bias = getattr(config, "attention_bias", False)
        inward, outward = bias or config.model_type.startswith("qwen2"), bias and config.model_type != "glm4_moe"
        self.qkv_proj = nn.Linear(config.hidden_size, sum(self.heads) * self.size, inward)
        self.o_proj = nn.Linear(self.heads[0] * self.size, config.hidden_size, outward)
        normed = config.model_type.startswith("qwen3")
        self.q_norm, self.k_norm = (RMSNorm(self.size, config) if normed else nn.Identity() for _ in "qk")

    def forward(self, x, rotate, metadata):
        q, k, v = self.qkv_proj(x).unflatten(1, (-1, self.size)).split(self.heads, dim=1)
        return self.o_proj(attend(metadata, self.layer, rotate(self.q_norm(q)), rotate(self.k_norm(k)), v).flatten(1))


class GatedMLP(nn.Module):
    def __init__(self, config, width):
        super().__init__()
        bias = getattr(config, "mlp_bias", False)
        self.gate_up_proj = nn.Linear(config.hidden_size, 2 * width, bias)
        self.down_proj = nn.Linear(width, config.hidden_size, bias)

    def forward(self, x):
        gate, up = self.gate_up_proj(x).chunk(2, dim=1)
        return self.down_proj(silu(gate) * up)


class MLP(nn.Module):
    """Nemotron's (_torch/modules/mlp.py, 01664808)."""

    def __init__(self, config):
        super().__init__()
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, config.mlp_bias)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, config.mlp_bias)

    def forward(self, x):
        return self.down_proj(self.up_proj(x).relu().square())


class MoE(nn.Module):
    """The chosen experts' weights add up to 1 (_torch/models/modeling_qwen3_moe.py, 010bb95f; modeling_mixtral.py,
    047098b7). The plugin reads none of the engine's experts, so they lie here as the checkpoint has them."""

    def __init__(self, config):
        super().__init__()
        self.top, width = config.num_experts_per_tok, getattr(config, "moe_intermediate_size", config.intermediate_size)
        count, size = getattr(config, "num_local_experts", None) or config.num_experts, config.hidden_size
        self.gate = nn.Linear(size, count, bias=False)
        self.names = ("w1", "w3", "w2") if config.model_type == "mixtral" else ("gate_proj", "up_proj", "down_proj")
        shapes = dict(zip(self.names, [(size, width), (size, width), (width, size)], strict=True))
        self.experts = nn.ModuleList(
            nn.ModuleDict({name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()}) for _ in range(count)
        )

    def forward(self, x):
        shares, chosen = self.route(self.gate(x))
        matrices = ([expert[name] for name in self.names] for expert in self.experts)
        every = torch.stack([down(silu(gate(x)) * up(x)) for gate, up, down in matrices], 1)
        return (every.take_along_dim(chosen[..., None], 1) * shares[..., None]).sum(1)

    def route(self, scores):
        top, chosen = scores.topk(self.top)
        return top.softmax(-1), chosen


class QwenMoE(MoE):
    """The weights are those of a softmax over all experts (_torch/models/modeling_qwen_moe.py, 000a01de)."""

    def __init__(self, config):
        super().__init__(config)
        self.shared_expert = GatedMLP(config, config.shared_expert_intermediate_size)
        self.shared_expert_gate = nn.Linear(config.hidden_size, 1, bias=False)

    def forward(self, x):
        return super().forward(x) + self.shared_expert_gate(x).sigmoid() * self.shared_expert(x)

    def route(self, scores):
        return scores.softmax(-1).topk(self.top)


class Glm4MoE(MoE):
    """Its `gate` gives the scores before the sigmoid (_torch/models/modeling_glm.py, 04f69cda)."""

    def __init__(self, config):
        super().__init__(config)
        self.gate.e_score_correction_bias = nn.Parameter(torch.empty(config.n_routed_experts))
        self.shared_experts = GatedMLP(config, config.moe_intermediate_size * config.n_shared_experts)
        self.factor = config.routed_scaling_factor

    def forward(self, x):
        return super().forward(x) + self.shared_experts(x)

    def route(self, scores):
        chosen = (scores.sigmoid() + self.gate.e_score_correction_bias).topk(self.top).indices
        shares = scores.sigmoid().gather(1, chosen)
        return shares / shares.sum(-1, keepdim=True) * self.factor, chosen


def feed_forward(config, layer):
    if config.model_type == "nemotron":
        return MLP(config)
    if not hasattr(config, "num_experts_per_tok") or layer < getattr(config, "first_k_dense_replace", 0):
        return GatedMLP(config, config.intermediate_size)
    return {"glm4_moe": Glm4MoE, "qwen2_moe": QwenMoE}.get(config.model_type, MoE)(config)


class DecoderLayer(nn.Module):
    def __init__(self, config, layer):
        super().__init__()
        self.self_attn = Attention(config, layer)
        self.feed = "block_sparse_moe" if config.model_type == "mixtral" else "mlp"
        self.add_module(self.feed, feed_forward(config, layer))
        self.input_layernorm, self.post_attention_layernorm = norm(config), norm(config)

    def forward(self, x, rotate, metadata):
        x = x + self.self_attn(self.input_layernorm(x), rotate, metadata)
        return x + self.get_submodule(self.feed)(self.post_attention_layernorm(x))


class DecoderModel(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(DecoderLayer(config, layer) for layer in range(config.num_hidden_layers))
        self.norm = norm(config)
        family = importlib.import_module(f"transformers.models.{config.model_type}.modeling_{config.model_type}")
        with torch.device("cpu"):
            rope = getattr(family, f"{config.architectures[0].removesuffix('ForCausalLM')}RotaryEmbedding")(config)
        self.frequencies, self.scale = rope.inv_freq, rope.attention_scaling

    def forward(self, metadata, input_ids, position_ids, inputs_embeds):
        x = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        angles = position_ids[0, :, None, None].float() * self.frequencies
        cos, sin = angles.cos() * self.scale, angles.sin() * self.scale

        def rotate(heads):
            low, high, rest = heads.float().tensor_split([len(self.frequencies), 2 * len(self.frequencies)], dim=-1)
            return torch.cat((low * cos - high * sin, high * cos + low * sin, rest), dim=-1).to(heads.dtype)

        for layer in self.layers:
            x = layer(x, rotate, metadata)
        return self.norm(x)


class DecoderModelForCausalLM(nn.Module):
    def __init__(self, model_config):
        super().__init__()
        self.model_config = model_config
        self.model = DecoderModel(self.config)
        self.lm_head = nn.Linear(self.config.hidden_size, self.config.vocab_size, bias=False)

    @property
    def config(self):
        return self.model_config.pretrained_config

    def load_weights(self, weights, device):
        def stacked(name):
            fused = name.split(".")[-2]
            if name == "lm_head.weight" and self.config.tie_word_embeddings:
                return weights["model.embed_tokens.weight"]
            if name in weights:  # Phi-3's come stacked (_torch/models/modeling_phi3.py, 000a01de).
                return weights[name].clone()
            return torch.cat([weights[name.replace(fused, part)] for part in FUSED.get(fused, [fused])])

        tensors = {name: stacked(name).to(device, self.config.dtype) for name, _ in self.named_parameters()}
        self.requires_grad_(False).load_state_dict(tensors, assign=True)
        if self.config.tie_word_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight
        self.model.frequencies = self.model.frequencies.to(device)

    def post_load_weights(self):
        """These aliases hide the real names from `named_parameters`."""
        for layer, following in zip(self.model.layers, self.model.layers[1:], strict=False):
            layer.next_layer_layernorm, layer.next_attn = following.input_layernorm, following.self_attn
        self.model.layers[-1].next_layer_layernorm = self.model.norm

    def forward(
        self, attn_metadata, input_ids=None, position_ids=None, inputs_embeds=None, return_context_logits=False, **_
    ):
        hidden = self.model(attn_metadata, input_ids, position_ids, inputs_embeds)
        if not return_context_logits:
            hidden = hidden[attn_metadata.seq_lens_cuda[: attn_metadata.num_seqs].cumsum(0) - 1]
        return self.lm_head(hidden).float()
