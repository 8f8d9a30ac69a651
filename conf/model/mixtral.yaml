# Mixtral 8x7B v0.1: 8 experts, of which a token uses 2
source: mistralai/Mixtral-8x7B-v0.1
architecture:
  model_type: mixtral
  architectures: [MixtralForCausalLM]
  dtype: bfloat16
  num_hidden_layers: 32
  hidden_size: 4096
  intermediate_size: 14336
  hidden_act: silu
  num_local_experts: 8
  num_experts_per_tok: 2
  num_attention_heads: 32
  num_key_value_heads: 8
  rms_norm_eps: 1.0e-5
  max_position_embeddings: 32768
  rope_theta: 1000000.0
  sliding_window: null
  vocab_size: 32000
  tie_word_embeddings: false
  bos_token_id: 1
  eos_token_id: 2
