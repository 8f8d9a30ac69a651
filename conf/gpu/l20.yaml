product: NVIDIA L20
compute_capability: "8.9"
sms: 92
memory_bytes: 46068MiB # nvidia-smi's total; CUDA reports a few hundred MiB less
bandwidth_gb_s: 864
tensor_tflops: 119
link_gb_s: 32 # PCIe 4.0 x16
