// Runs of 16-bit values, moved between global memory and registers in the widest accesses that their length allows.
#pragma once
#include "core/fp8.cuh"

template <class Type> DEV float rounded(float x) { return widen<Type>(narrow<Type>(x)); }

template <int N> DEV void load_words(u32* words, u64 address) {
  if constexpr (N == 4) {
    uint4 v = read_only<uint4>(address);
    words[0] = v.x, words[1] = v.y, words[2] = v.z, words[3] = v.w;
  } else if constexpr (N == 2) {
    uint2 v = read_only<uint2>(address);
    words[0] = v.x, words[1] = v.y;
  } else {
    words[0] = read_only<u32>(address);
  }
}

template <int N> DEV void store_words(u64 address, const u32* words) {
  if constexpr (N == 4) store(address, uint4{words[0], words[1], words[2], words[3]});
  else if constexpr (N == 2) store(address, uint2{words[0], words[1]});
  else store(address, words[0]);
}

// One of SHARERS equal shares of a vector. The shares interleave, so that the sharers' accesses coalesce.
template <int WORDS, int SHARERS> struct Share {
  static constexpr int N = WORDS % 4 == 0 ? 4 : WORDS % 2 == 0 ? 2 : 1;
  u32 words[WORDS];

  DEV void load(u64 vector, int sharer) {
#pragma unroll
    for (int i = 0; i < WORDS; i += N) load_words<N>(words + i, vector + (i * SHARERS + sharer * N) * 4);
  }

  // The same columns of a vector of FP8.
  template <class Type> DEV void load_fp8(u64 vector, int sharer) {
#pragma unroll
    for (int i = 0; i < WORDS; i += N) {
      u32 bytes[2];
      u64 address = vector + (i * SHARERS + sharer * N) * 2;
      if constexpr (N == 1) bytes[0] = read_only<u16>(address);
      else load_words<N / 2>(bytes, address);
#pragma unroll
      for (int j = 0; j < N; j++) {
        u32 pair = fp8_to_fp16(bytes[j / 2] >> j % 2 * 16);
        words[i + j] = Type::NARROW_RANGE ? pair : Type::pack(Fp16::low(pair), Fp16::high(pair));
      }
    }
  }

  DEV void save(u64 vector, int sharer) const {
#pragma unroll
    for (int i = 0; i < WORDS; i += N) store_words<N>(vector + (i * SHARERS + sharer * N) * 4, words + i);
  }
};
