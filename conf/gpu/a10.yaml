product: NVIDIA A10
compute_capability: "8.6"
sms: 72
memory_bytes: 22731MiB
bandwidth_gb_s: 600
tensor_tflops: 125
link_gb_s: 32 # PCIe 4.0 x16
