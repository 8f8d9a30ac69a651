// RMS norm over one head, with a constant added to the gain.
#pragma once
#include "ops/head_norm.cuh"

template <int D, class Type> struct OffsetHeadNorm : HeadNorm<D, Type> {
  using Head = HeadVector<D>;
  float offset;

  DEV OffsetHeadNorm(const Head& head, u64 gain, float epsilon, float offset) : HeadNorm<D, Type>(head, gain, epsilon), offset(offset) {}

  DEV void operator()(Head& head) const {
    float squares = sum_of<2 * Head::PAIRS>([&](int i) { return head.x[i / 2][i % 2] * head.x[i / 2][i % 2]; });
    float scale = inverse_root(sum_over_lanes(squares) * (1.f / D) + this->epsilon);
#pragma unroll
    for (int i = 0; i < 2 * Head::PAIRS; i++) head.x[i / 2][i % 2] *= scale * (offset + widen<Type>(this->gains[i / 2][i % 2]));
  }
};
