// What the ops on heads work out from a token's position, in the megakernel and in prefill.
#pragma once
#include "core/basics.cuh"

DEV void rope_angle(const float* frequency, int position, float& sine, float& cosine) {
  // Rounded to float32 as in training. The hardware's sine is accurate only near 0, so whole turns come off first,
  // with 2 pi split into two floats.
  float angle = exact_product((float)position, read_only<float>((u64)frequency));
  float turns = rintf(angle * 0.15915494309189535f);
  sine_cosine(fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, angle)), sine, cosine);
}

DEV float position_factor(float growth, u32 period, u32 position) { return 1.f + growth * logf(1.f + position / period); }

// Rope on a head's first `turned` columns, in pairs that lie `distance` apart. Both are constants, so the divisions
// and the loops below fold away.
struct Pairing {
  u32 turned, distance;

  DEV bool turns(u32 column) const { return column < turned; }
  DEV bool leads(u32 column) const { return column / distance % 2 == 0; }
  DEV u32 partner(u32 column) const { return leads(column) ? column + distance : column - distance; }

  // A column's result is itself times the cosine, plus its partner times the sine.
  DEV void factors(const float* frequencies, float scale, int position, u32 column, float& sine, float& cosine) const {
    rope_angle(frequencies + (turns(column) ? column / (2 * distance) * distance + column % distance : 0), position, sine, cosine);
    sine *= leads(column) ? -scale : scale, cosine *= scale;
  }
};
