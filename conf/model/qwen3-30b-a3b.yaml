# Qwen3 30B-A3B, the 2507 version: 128 experts, of which a token uses 8
source: Qwen/Qwen3-30B-A3B-Instruct-2507
architecture:
  model_type: qwen3_moe
  architectures: [Qwen3MoeForCausalLM]
  dtype: bfloat16
  num_hidden_layers: 48
  hidden_size: 2048
  intermediate_size: 6144
  moe_intermediate_size: 768
  hidden_act: silu
  num_experts: 128
  num_experts_per_tok: 8
  norm_topk_prob: true
  num_attention_heads: 32
  num_key_value_heads: 4
  head_dim: 128
  rms_norm_eps: 1.0e-6
  max_position_embeddings: 262144
  rope_theta: 10000000.0
  use_sliding_window: false
  vocab_size: 151936
  tie_word_embeddings: false
  bos_token_id: 151643
  eos_token_id: 151645
