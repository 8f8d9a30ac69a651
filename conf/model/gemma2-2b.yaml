# Gemma 2 2B, instruction-tuned
source: google/gemma-2-2b-it
architecture:
  model_type: gemma2
  architectures: [Gemma2ForCausalLM]
  dtype: bfloat16
  num_hidden_layers: 26
  hidden_size: 2304
  intermediate_size: 9216
  hidden_activation: gelu_pytorch_tanh
  num_attention_heads: 8
  num_key_value_heads: 4
  head_dim: 256
  query_pre_attn_scalar: 256
  attn_logit_softcapping: 50.0
  final_logit_softcapping: 30.0
  rms_norm_eps: 1.0e-6
  max_position_embeddings: 8192
  rope_theta: 10000.0
  sliding_window: 4096
  vocab_size: 256000
  tie_word_embeddings: true
  bos_token_id: 2
  eos_token_id: [1, 107]
