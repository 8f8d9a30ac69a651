product: NVIDIA A10
compute_capability: "8.6"
sms: 72
memory_bytes: 23028MiB # nvidia-smi's total; CUDA reports a few hundred MiB less
bandwidth_gb_s: 600
tensor_tflops: 125
link_gb_s: 32 # PCIe 4.0 x16
