# The text model of Ministral 3 8B Base
source: mistralai/Ministral-3-8B-Base-2512
architecture:
  model_type: ministral3
  architectures: [Ministral3ForCausalLM]
  dtype: bfloat16
  num_hidden_layers: 34
  hidden_size: 4096
  intermediate_size: 14336
  hidden_act: silu
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 128
  rms_norm_eps: 1.0e-5
  max_position_embeddings: 262144
  rope_parameters:
    rope_type: yarn
    rope_theta: 1000000.0
    factor: 16.0
    original_max_position_embeddings: 16384
    beta_fast: 32.0
    beta_slow: 1.0
    mscale: 1.0
    mscale_all_dim: 1.0
    llama_4_scaling_beta: 0.1
  sliding_window: null
  vocab_size: 131072
  tie_word_embeddings: false
  bos_token_id: 1
  eos_token_id: 2
