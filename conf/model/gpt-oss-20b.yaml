# gpt-oss 20B: 32 experts in MXFP4, of which a token uses 4; attention sinks, and a window in every other layer
source: openai/gpt-oss-20b
architecture:
  model_type: gpt_oss
  architectures: [GptOssForCausalLM]
  dtype: bfloat16
  num_hidden_layers: 24
  hidden_size: 2880
  intermediate_size: 2880
  num_local_experts: 32
  num_experts_per_tok: 4
  swiglu_limit: 7.0
  num_attention_heads: 64
  num_key_value_heads: 8
  head_dim: 64
  attention_bias: true
  sliding_window: 128
  rms_norm_eps: 1.0e-5
  max_position_embeddings: 131072
  rope_theta: 150000.0
  rope_scaling:
    rope_type: yarn
    factor: 32.0
    beta_fast: 32.0
    beta_slow: 1.0
    original_max_position_embeddings: 4096
    truncate: false
  vocab_size: 201088
  tie_word_embeddings: false
  pad_token_id: 199999
  eos_token_id: 200002
  quantization_config:
    quant_method: mxfp4
    modules_to_not_convert: [model.layers.*.self_attn, model.layers.*.mlp.router, model.embed_tokens, lm_head]
