// RMS norm over one head.
#pragma once
#include "ops/head_vector.cuh"

template <int D, class Type> struct HeadNorm {
  using Head = HeadVector<D>;
  u16 gains[Head::PAIRS][2];
  float epsilon;

  DEV HeadNorm(const Head& head, u64 gain, float epsilon) : epsilon(epsilon) {
#pragma unroll
    for (int i = 0; i < 2 * Head::PAIRS; i++) gains[i / 2][i % 2] = read_only<u16>(gain + head.column(i / 2, i % 2) * 2);
  }

  DEV void operator()(Head& head) const {
    float total = 0;
#pragma unroll
    for (auto& pair : head.x) total += pair[0] * pair[0] + pair[1] * pair[1];
    float scale = inverse_root(sum_over_lanes(total) * (1.f / D) + epsilon);
#pragma unroll
    for (int i = 0; i < 2 * Head::PAIRS; i++) head.x[i / 2][i % 2] *= scale * widen<Type>(gains[i / 2][i % 2]);
  }
};
