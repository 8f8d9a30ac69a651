product: NVIDIA GeForce RTX 5090
compute_capability: "12.0"
sms: 170
memory_bytes: 32109MiB
bandwidth_gb_s: 1792
tensor_tflops: 209.5 # with fp32 accumulation
link_gb_s: 64 # PCIe 5.0 x16
