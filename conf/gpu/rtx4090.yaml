product: NVIDIA GeForce RTX 4090
compute_capability: "8.9"
sms: 128
memory_bytes: 24080MiB
bandwidth_gb_s: 1008
tensor_tflops: 165.2 # with fp32 accumulation
link_gb_s: 32 # PCIe 4.0 x16
