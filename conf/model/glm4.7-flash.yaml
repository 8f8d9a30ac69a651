# GLM-4.7-Flash: latent attention, a dense first layer, and then 64 experts, of which a token uses 4 and a shared one
source: zai-org/GLM-4.7-Flash
architecture:
  model_type: glm4_moe_lite
  architectures: [Glm4MoeLiteForCausalLM]
  dtype: bfloat16
  num_hidden_layers: 47
  first_k_dense_replace: 1
  hidden_size: 2048
  intermediate_size: 10240
  moe_intermediate_size: 1536
  hidden_act: silu
  n_routed_experts: 64
  n_shared_experts: 1
  num_experts_per_tok: 4
  norm_topk_prob: true
  routed_scaling_factor: 1.8
  num_attention_heads: 20
  num_key_value_heads: 20
  q_lora_rank: 768
  kv_lora_rank: 512
  qk_nope_head_dim: 192
  qk_rope_head_dim: 64
  v_head_dim: 256
  rms_norm_eps: 1.0e-5
  max_position_embeddings: 202752
  rope_theta: 1000000.0
  partial_rotary_factor: 1.0
  vocab_size: 154880
  tie_word_embeddings: false
  eos_token_id: [154820, 154827, 154829]
