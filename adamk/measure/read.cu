// Reads a buffer once and does nothing with it: no step can take its bytes from memory faster.
// The host defines LOADS, the 16-byte loads of one thread, and launches exactly enough threads.

struct Arguments {
  const uint4* data;
  unsigned* sink;
};

extern "C" __global__ void read_all(const Arguments arguments) {
  const uint4* mine = arguments.data + (size_t)blockIdx.x * blockDim.x * LOADS + threadIdx.x;
  unsigned sum = 0;
#pragma unroll
  for (int i = 0; i < LOADS; i++) {
    uint4 words;
    // Streaming loads, since nothing is read twice.
    asm("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
        : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
        : "l"(mine + i * blockDim.x));
    sum ^= words.x ^ words.y ^ words.z ^ words.w;
  }
  // Almost never true, but the compiler cannot know, so it keeps the loads.
  if (sum == 0x9e3779b9u) *arguments.sink = sum;
}
