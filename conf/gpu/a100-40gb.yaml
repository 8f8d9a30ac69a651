product: NVIDIA A100 40GB
compute_capability: "8.0"
sms: 108
memory_bytes: 40339MiB # the SXM card's
bandwidth_gb_s: 1555
tensor_tflops: 312
link_gb_s: 300 # NVLink 3, as the SXM card has
