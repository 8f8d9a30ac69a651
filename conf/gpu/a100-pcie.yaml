product: NVIDIA A100 80GB PCIe
compute_capability: "8.0"
sms: 108
memory_bytes: 81049MiB
bandwidth_gb_s: 1935
tensor_tflops: 312
link_gb_s: 32 # PCIe 4.0 x16, with no NVLink bridge
