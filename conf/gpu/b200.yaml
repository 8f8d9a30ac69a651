product: NVIDIA B200
compute_capability: "10.0"
sms: 148
memory_bytes: 182631MiB
bandwidth_gb_s: 7672
tensor_tflops: 2250
link_gb_s: 900 # NVLink 5
