# The text model of Qwen3.5 35B-A3B: a hybrid with 256 experts, of which a token uses 8, and a shared one
source: Qwen/Qwen3.5-35B-A3B
architecture:
  model_type: qwen3_5_moe_text
  architectures: [Qwen3_5MoeForCausalLM]
  dtype: bfloat16
  num_hidden_layers: 40
  full_attention_interval: 4
  hidden_size: 2048
  moe_intermediate_size: 512
  shared_expert_intermediate_size: 512
  num_experts: 256
  num_experts_per_tok: 8
  hidden_act: silu
  num_attention_heads: 16
  num_key_value_heads: 2
  head_dim: 256
  linear_num_key_heads: 16
  linear_num_value_heads: 32
  linear_key_head_dim: 128
  linear_value_head_dim: 128
  linear_conv_kernel_dim: 4
  mamba_ssm_dtype: float32
  rms_norm_eps: 1.0e-6
  max_position_embeddings: 262144
  rope_parameters:
    rope_type: default
    rope_theta: 10000000.0
    partial_rotary_factor: 0.25
    mrope_interleaved: true
    mrope_section: [11, 11, 10]
  vocab_size: 248320
  tie_word_embeddings: false
  eos_token_id: 248044
