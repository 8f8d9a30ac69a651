# Falcon 7B Instruct: 71 heads on one KV head
source: tiiuae/falcon-7b-instruct
architecture:
  model_type: falcon
  architectures: [FalconForCausalLM]
  dtype: bfloat16
  num_hidden_layers: 32
  hidden_size: 4544
  num_attention_heads: 71
  multi_query: true
  new_decoder_architecture: false
  parallel_attn: true
  alibi: false
  bias: false
  layer_norm_epsilon: 1.0e-5
  max_position_embeddings: 2048
  vocab_size: 65024
  tie_word_embeddings: true
  bos_token_id: 11
  eos_token_id: 11
