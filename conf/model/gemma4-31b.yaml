# The text model of Gemma 4 31B. Every sixth layer is a full one
source: google/gemma-4-31B-it
architecture:
  model_type: gemma4_text
  architectures: [Gemma4ForCausalLM]
  dtype: bfloat16
  num_hidden_layers: 60
  hidden_size: 5376
  intermediate_size: 21504
  num_attention_heads: 32
  num_key_value_heads: 16
  num_global_key_value_heads: 4
  hidden_activation: gelu_pytorch_tanh
  hidden_size_per_layer_input: 0
  head_dim: 256
  global_head_dim: 512
  attention_k_eq_v: true
  use_bidirectional_attention: vision
  sliding_window: 1024
  rms_norm_eps: 1.0e-6
  final_logit_softcapping: 30.0
  max_position_embeddings: 262144
  rope_parameters:
    full_attention:
      rope_type: proportional
      rope_theta: 1000000.0
      partial_rotary_factor: 0.25
    sliding_attention:
      rope_type: default
      rope_theta: 10000.0
  vocab_size: 262144
  tie_word_embeddings: true
  bos_token_id: 2
  eos_token_id: 1
