name: sample
version: 1.10
model:
  source: ./model
  quantization_rules: [{modules: [down_proj], quantization: w4a16}]
gpu: h100
batch: {sizes: [2], max_context: 64}
slo: {tpot_ms: 25}
search: {record: sample.tuning.yaml, pin: {page_bytes: 8192, pages: 4}}
bundle_weights: true
