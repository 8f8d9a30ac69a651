// Rotary position embedding of one head.
#pragma once
#include "ops/head_vector.cuh"

template <int D> struct Rope {
  using Head = HeadVector<D>;
  float sines[Head::PAIRS], cosines[Head::PAIRS];

  DEV Rope(const Head& head, const float* frequencies, float scale, int position) {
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
