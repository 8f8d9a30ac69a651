# The text model of Devstral Small 2, in FP8 with a scale for each matrix, as it is published
source: mistralai/Devstral-Small-2-24B-Instruct-2512
architecture:
  model_type: ministral3
  architectures: [Ministral3ForCausalLM]
  dtype: bfloat16
  num_hidden_layers: 40
  hidden_size: 5120
  intermediate_size: 32768
  hidden_act: silu
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 128
  rms_norm_eps: 1.0e-5
  max_position_embeddings: 393216
  rope_parameters:
    rope_type: yarn
    rope_theta: 100000000.0
    factor: 48.0
    original_max_position_embeddings: 8192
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
  quantization_config:
    quant_method: fp8
    activation_scheme: static
