# Written by `adamk tune`. Name this file as search.record, and builds use it with no GPU.
adamk_tuning: 1

# It holds for this card, model and workload only.
gpu: h100
compute_capability: '9.0'
sms: 132
smem_bytes: 232448
bandwidth_gb_s: 3352.0
code_path: bulk
graph: sha256:0071181acb3da7c10f6febedb60cfdedbb457ec13c34532b37a8316ec30e21ca
dtype: bf16
batch_sizes: [2]
max_context: 64
page_tokens: 32

# The pins that it was tuned under.
pin:
  page_bytes: 8192
  pages: 4

# The most candidates that were measured for each variant.
budget: 1

# The cost model's figures for the card.
timings:
  launch: 8198.0
  stream_copy: 0.2681
  stream_jump: 2.356
  stream_share: 0.9989
  memory_latency: 469.3
  cache_latency: 179.3
  receive_kib: 13.62
  issue_page: 424.6
  prefetch_page: 503.7
  issue_bulk_copy: 23.59
  issue_share: 0.8875
  issue_async_kib: 39.99
  product: 290.0
  few_warps_share: 0.0771
  few_warps_unpacking_share: 0.65
  drain_page: 26.26
  drain_kib: 9.985
  drain_quad_kib: 2.622
  drain_input_kib: 5.296
  unpack_kib: 18.0
  unpack_codes: 1.5
  unpack_octet_codes: 5.4
  digit_kib: 6.0
  digit_duo_codes: 2.3
  to_digits: 60.0
  to_digits_kib: 20.0
  handover: 235.0
  round_trip: 273.7
  queue_share: 0.3023
  free_queue: 1316.0
  longest_queue: 1624.0
  prefetcher_delay: 27.71
  loader_delay: 17.48
  crowding_kib: 1.576
  leak_share: 1.532
  prefetch_cover_share: 0.3431
  prefetch_waste_share: 0.0
  deep_queue_share: 0.01794
  gather_kib: 42.88
  gather_row_kib: 13.0
  later_trip_share: 0.25
  fetch: 300.0
  fetch_kib: 10.5
  fetch_norm_kib: 4.4
  few_warps_fetching_share: 1.7
  count: 117.9
  announce: 752.1
  copy_kib: 26.54
  norm: 72.97
  norm_kib: 14.09
  reduce: 267.1
  reduce_turn: 40.26
  scan_page: 50.07
  scan_round: 204.2
  scan_kib: 17.63
  scan_hold: 1077.0
  reread_kib: 1.71
  merge: 396.9
  merge_turn: 100.9
  join_kib: 245.2
  join_split: 122.8
  choose_expert: 57.79
  widen_kib: 13.0
  widen_octet_codes: 7.381
  widen_phase: 625.0
  stream_kib: 8.0
  hold_unit: 95.0
  hold_kib: 1.6
  hold_norm_kib: 4.8
  held_page: 90.0
  held_kib: 8.1
  held_octet_kib: 0.95

# How near this model's prefill comes to the card's datasheet.
prefill:
  op_us: 2.537
  tensor_share: 0.566
  attention_share: 0.2866
  stream_share: 0.9312
  launch_us: 76.06
  cudnn_share: 0.6281
  fused_share: 0.3209
  expert_share: 0.266
  grouped_share: 0.7725
  scored_share: 0.7626
  pass_us: 646.4
  scans_a_us: 123400.0
  request_us: 733.8
  route_us: 82.97
  long_share: 0.7039
  tail_share: 0.4601
  unpack_share: 0.4858
  attention_columns: 24.47
  cudnn_columns: 84.7

# The fastest schedule for each batch size, and for rows of up to `context` tokens.
variants:
- batch: 2
  context: 64
  measured_ms: 0.02196
  predicted_ms: 0.023206
  choices:
    page_bytes: 8192
    pages: 4
    in_flight: 2
    loader_warps: 3
    consumer_warps: 8
    prefetch_pages: 0
    pause_cycles: 500
    run_ahead: 1
    arrangement: 0
    attention_splits: 1
    attention_heads: 1
    self_attn.q_proj+k_proj+v_proj.tile_rows: 8
    self_attn.q_proj+k_proj+v_proj.tile_columns: 64
    self_attn.q_proj+k_proj+v_proj.chunk_columns: 64
    self_attn.q_proj+k_proj+v_proj.block_outputs: 8
    self_attn.q_proj+k_proj+v_proj.row_granule: 8
    self_attn.q_proj+k_proj+v_proj.chunk_buffers: 0
    self_attn.q_proj+k_proj+v_proj.digits: 0
    self_attn.q_proj+k_proj+v_proj.direct: 0
    self_attn.o_proj.tile_rows: 8
    self_attn.o_proj.tile_columns: 64
    self_attn.o_proj.chunk_columns: 64
    self_attn.o_proj.block_outputs: 1
    self_attn.o_proj.row_granule: 1
    self_attn.o_proj.chunk_buffers: 0
    self_attn.o_proj.digits: 0
    self_attn.o_proj.direct: 0
    mlp.gate_proj+up_proj.tile_rows: 8
    mlp.gate_proj+up_proj.tile_columns: 64
    mlp.gate_proj+up_proj.chunk_columns: 64
    mlp.gate_proj+up_proj.block_outputs: 1
    mlp.gate_proj+up_proj.row_granule: 1
    mlp.gate_proj+up_proj.chunk_buffers: 0
    mlp.gate_proj+up_proj.digits: 0
    mlp.gate_proj+up_proj.direct: 0
    mlp.down_proj.tile_rows: 16
    mlp.down_proj.tile_columns: 128
    mlp.down_proj.chunk_columns: 128
    mlp.down_proj.block_outputs: 8
    mlp.down_proj.row_granule: 8
    mlp.down_proj.chunk_buffers: 0
    mlp.down_proj.digits: 0
    mlp.down_proj.direct: 0
    logits.tile_rows: 8
    logits.tile_columns: 64
    logits.chunk_columns: 64
    logits.block_outputs: 3
    logits.row_granule: 1
    logits.chunk_buffers: 0
    logits.digits: 0
    logits.direct: 0
