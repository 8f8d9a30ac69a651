product: NVIDIA L40S
compute_capability: "8.9"
sms: 142
memory_bytes: 45589MiB
bandwidth_gb_s: 864
tensor_tflops: 362
link_gb_s: 32 # PCIe 4.0 x16
