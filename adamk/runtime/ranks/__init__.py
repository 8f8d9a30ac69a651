"""A sharded artifact on several GPUs, with a process for each. The caller's is the first, and leads the others."""
