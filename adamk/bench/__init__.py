"""The benchmarks of `adamk bench`: a step, the paper's requests, the server, the plugins and transfers."""
