product: NVIDIA H100 SXM
compute_capability: "9.0"
sms: 132
memory_bytes: 81007MiB
bandwidth_gb_s: 3352
tensor_tflops: 989
link_gb_s: 450 # NVLink 4
