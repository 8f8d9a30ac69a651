product: NVIDIA H100 PCIe
compute_capability: "9.0"
sms: 114
memory_bytes: 81007MiB
bandwidth_gb_s: 2000
tensor_tflops: 756
link_gb_s: 64 # PCIe 5.0 x16, with no NVLink bridge
