product: NVIDIA L4
compute_capability: "8.9"
sms: 58
memory_bytes: 22565MiB
bandwidth_gb_s: 300
tensor_tflops: 120
link_gb_s: 32 # PCIe 4.0 x16
