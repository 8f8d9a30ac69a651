product: NVIDIA A100 80GB SXM
compute_capability: "8.0"
sms: 108
memory_bytes: 81157MiB
bandwidth_gb_s: 2039
tensor_tflops: 312
link_gb_s: 300 # NVLink 3
