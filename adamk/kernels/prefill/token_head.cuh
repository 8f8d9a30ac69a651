// Prefill's ops on one head of one token, which a warp holds. Each rounds where PyTorch does.
#pragma once
#include "core/words.cuh"

template <class Type, int D> struct TokenHead {
  // A lane holds two neighbouring columns, and the two that rope pairs with them, half a head on.
  static constexpr int TURNS = ceil_div(D / 4, LANES);
  float x[TURNS * 4];  // 0 past the head's end

  static DEV int column(int turn) { return (turn * LANES + lane_index()) * 2; }
  static DEV bool holds(int turn) { return column(turn) < D / 2; }

  DEV explicit TokenHead(u64 head) {
#pragma unroll
    for (int i = 0; i < TURNS * 2; i++) {
      u32 word = holds(i / 2) ? read_only<u32>(head + column(i / 2) * 2 + i % 2 * D) : 0;
      x[2 * i] = Type::low(word), x[2 * i + 1] = Type::high(word);
    }
  }

  DEV void save(u64 head) const {
#pragma unroll
    for (int i = 0; i < TURNS * 2; i++)
      if (holds(i / 2)) store(head + column(i / 2) * 2 + i % 2 * D, Type::pack(x[2 * i], x[2 * i + 1]));
  }

  template <int KV_HEADS, int PAGE_TOKENS> DEV void cache(u64 pool, int place, int kv_head) const {
    if (place >= 0) save(pool + (((u64)(place / PAGE_TOKENS) * KV_HEADS + kv_head) * PAGE_TOKENS + place % PAGE_TOKENS) * D * 2);
  }

  DEV void scale(float factor) {
#pragma unroll
    for (int i = 0; i < TURNS * 4; i++) x[i] = rounded<Type>(x[i] * factor);
  }

  DEV void rms_norm(u64 gains, float epsilon, float offset = 0) {
    TokenHead gain(gains);
    float squares = sum_over_lanes(sum_of<TURNS * 4>([&](int i) { return x[i] * x[i]; }));
    float factor = inverse_root(squares * (1.f / D) + epsilon);
#pragma unroll
    for (int i = 0; i < TURNS * 4; i++) x[i] = rounded<Type>(offset ? (offset + gain.x[i]) * (x[i] * factor) : gain.x[i] * rounded<Type>(x[i] * factor));
  }

  DEV void rope(const float* frequencies, float factor, int position) {
#pragma unroll
    for (int i = 0; i < TURNS * 2; i++) {
      if (!holds(i / 2)) continue;
      // As in ops/head_ops.cuh, whole turns come off before the hardware's sine.
      float angle = exact_product((float)position, read_only<float>((u64)(frequencies + column(i / 2) + i % 2)));
      float turns = rintf(angle * 0.15915494309189535f), sine, cosine;
      sine_cosine(fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, angle)), sine, cosine);
      sine = rounded<Type>(sine * factor), cosine = rounded<Type>(cosine * factor);
      int at = i / 2 * 4 + i % 2;
      float a = x[at], b = x[at + 2];
      x[at] = rounded<Type>(rounded<Type>(a * cosine) - rounded<Type>(b * sine));
      x[at + 2] = rounded<Type>(rounded<Type>(b * cosine) + rounded<Type>(a * sine));
    }
  }
};
