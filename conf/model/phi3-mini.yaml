# Phi-3 Mini Instruct, the version with 4096 positions
source: microsoft/Phi-3-mini-4k-instruct
architecture:
  model_type: phi3
  architectures: [Phi3ForCausalLM]
  dtype: bfloat16
  num_hidden_layers: 32
  hidden_size: 3072
  intermediate_size: 8192
  hidden_act: silu
  num_attention_heads: 32
  num_key_value_heads: 32
  rms_norm_eps: 1.0e-5
  max_position_embeddings: 4096
  original_max_position_embeddings: 4096
  rope_theta: 10000.0
  sliding_window: 2047
  vocab_size: 32064
  tie_word_embeddings: false
  bos_token_id: 1
  eos_token_id: 32000
