// The ops that attention applies to a head of q, k or v: HeadKind for each kind. It is constructed from the head and
// the op's device arguments, and fetches what it needs then, before the head has arrived.
#pragma once
#include "ops/head_vector.cuh"

template <int D, class Type> struct HeadScale {
  float factor;

  DEV HeadScale(const HeadVector<D>&, float factor) : factor(factor) {}

  DEV void operator()(HeadVector<D>& head) const {
#pragma unroll
    for (auto& pair : head.x) pair[0] *= factor, pair[1] *= factor;
  }
};

template <int D, class Type> struct HeadRmsNorm {
  using Head = HeadVector<D>;
  u16 gains[Head::PAIRS][2];
  float epsilon, offset;

  // Adding -0 changes no number, so the compiler leaves it out.
  DEV HeadRmsNorm(const Head& head, u64 gain, float epsilon, float offset = -0.f) : epsilon(epsilon), offset(offset) {
#pragma unroll
    for (int i = 0; i < 2 * Head::PAIRS; i++) gains[i / 2][i % 2] = read_only<u16>(gain + head.column(i / 2, i % 2) * 2);
  }

  DEV void operator()(Head& head) const {
    float total = 0;
#pragma unroll
    for (auto& pair : head.x) total += pair[0] * pair[0] + pair[1] * pair[1];
    float scale = inverse_root(sum_over_lanes(total) * (1.f / D) + epsilon);
#pragma unroll
    for (int i = 0; i < 2 * Head::PAIRS; i++) head.x[i / 2][i % 2] *= scale * (widen<Type>(gains[i / 2][i % 2]) + offset);
  }
};

template <int D, class Type> struct HeadRope {
  using Head = HeadVector<D>;
  float sines[Head::PAIRS], cosines[Head::PAIRS];

  DEV HeadRope(const Head& head, const float* frequencies, float scale, int position) {
#pragma unroll
    for (int pair = 0; pair < Head::PAIRS; pair++) {
      // Rounded to float32 as in training. The hardware's sine is accurate only near 0, so whole turns come off
      // first, with 2 pi split into two floats.
      float angle = exact_product((float)position, read_only<float>((u64)(frequencies + head.column(pair, 0))));
      float turns = rintf(angle * 0.15915494309189535f);
      sine_cosine(fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, angle)), sines[pair], cosines[pair]);
      sines[pair] *= scale, cosines[pair] *= scale;
    }
  }

  DEV void operator()(Head& head) const {
#pragma unroll
    for (int pair = 0; pair < Head::PAIRS; pair++) {
      float a = head.x[pair][0], b = head.x[pair][1];
      head.x[pair][0] = a * cosines[pair] - b * sines[pair];
      head.x[pair][1] = b * cosines[pair] + a * sines[pair];
    }
  }
};
