product: NVIDIA H200
compute_capability: "9.0"
sms: 132
memory_bytes: 143156MiB
bandwidth_gb_s: 4800
tensor_tflops: 989
link_gb_s: 450 # NVLink 4
