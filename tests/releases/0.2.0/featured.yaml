name: featured
model: {source: ./model, adapter: ./adapter, packing: lossless, cache_quantization: fp8}
gpu: h100
batch: {sizes: [2], max_context: 128, cache_tokens: 1024}
speculation: {draft: ./draft, tokens: 3}
beam: {width: 4}
catalogues: {products: products.csv}
slo: {tpot_ms: 25, prompt_tokens: 16, output_tokens: 8, requests_per_s: 10, trace: trace.csv}
bundle_weights: true
