# Falcon 40B
source: tiiuae/falcon-40b
architecture:
  model_type: falcon
  architectures: [FalconForCausalLM]
  dtype: bfloat16
  num_hidden_layers: 60
  hidden_size: 8192
  num_attention_heads: 128
  num_kv_heads: 8
  new_decoder_architecture: true
  parallel_attn: true
  alibi: false
  bias: false
  layer_norm_epsilon: 1.0e-5
  max_position_embeddings: 2048
  vocab_size: 65024
  tie_word_embeddings: true
  bos_token_id: 11
  eos_token_id: 11
