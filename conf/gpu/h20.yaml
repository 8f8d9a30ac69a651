product: NVIDIA H20
compute_capability: "9.0"
sms: 78
memory_bytes: 97285MiB
bandwidth_gb_s: 4000
tensor_tflops: 148
link_gb_s: 450 # NVLink 4
