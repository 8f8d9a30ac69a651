# No latency target: a plan's verdict is `no-slo`.
tpot_ms: null
ttft_ms: null
request_ms: null
requests_per_s: null
trace: null
