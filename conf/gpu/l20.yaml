product: NVIDIA L20
compute_capability: "8.9"
sms: 92
memory_bytes: 45457MiB
bandwidth_gb_s: 864
tensor_tflops: 119
link_gb_s: 32 # PCIe 4.0 x16
