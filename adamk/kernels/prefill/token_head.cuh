// Prefill's ops on one head of one token, which a warp holds. Each rounds where PyTorch does.
#pragma once
#include "core/words.cuh"
#include "ops/positions.cuh"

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

  template <int KV_HEADS, int PAGE_TOKENS> static DEV u64 entry(int place, int kv_head) {
    return ((u64)(place / PAGE_TOKENS) * KV_HEADS + kv_head) * PAGE_TOKENS + place % PAGE_TOKENS;
  }

  template <int KV_HEADS, int PAGE_TOKENS> DEV void cache(u64 pool, int place, int kv_head) const {
    if (place >= 0) save(pool + entry<KV_HEADS, PAGE_TOKENS>(place, kv_head) * D * 2);
  }

  // `factor` is the inverse of the layer's scale.
  template <int KV_HEADS, int PAGE_TOKENS> DEV void cache(u64 pool, int place, int kv_head, float factor) const {
    u64 head = pool + entry<KV_HEADS, PAGE_TOKENS>(place, kv_head) * D;
#pragma unroll
    for (int i = 0; i < TURNS * 2; i++)
      if (place >= 0 && holds(i / 2)) store(head + column(i / 2) + i % 2 * (D / 2), u16(to_fp8(x[2 * i] * factor) | to_fp8(x[2 * i + 1] * factor) << 8));
  }

  // In a cache of latents: from column FIRST on of a token whose first WIDTH columns lie in `keys`, and the rest in `values`.
  template <int WIDTH, int FIRST> DEV void cache_latent(u64 keys, u64 values, int place) const {
#pragma unroll
    for (int i = 0; i < TURNS * 2; i++) {
      int own = FIRST + column(i / 2) + i % 2 * (D / 2);
      u64 row = (own < WIDTH ? keys : values - WIDTH * 2) + (u64)place * WIDTH * 2;
      if (place >= 0 && holds(i / 2)) store(row + own * 2, Type::pack(x[2 * i], x[2 * i + 1]));
    }
  }

  DEV void scale(float factor) {
#pragma unroll
    for (int i = 0; i < TURNS * 4; i++) x[i] = rounded<Type>(x[i] * factor);
  }

  DEV void position_scale(float factor) { scale(rounded<Type>(factor)); }

  DEV void rms_norm(u64 gains, float epsilon, float offset = 0) {
    TokenHead gain(gains);
    float squares = sum_over_lanes(sum_of<TURNS * 4>([&](int i) { return x[i] * x[i]; }));
    float factor = inverse_root(squares * (1.f / D) + epsilon);
#pragma unroll
    for (int i = 0; i < TURNS * 4; i++) x[i] = rounded<Type>(offset ? (offset + gain.x[i]) * (x[i] * factor) : gain.x[i] * rounded<Type>(x[i] * factor));
  }

  DEV void plain_rms_norm(float epsilon) {
    scale(inverse_root(sum_over_lanes(sum_of<TURNS * 4>([&](int i) { return x[i] * x[i]; })) * (1.f / D) + epsilon));
  }

  DEV void rope(const float* frequencies, float factor, int position) {
#pragma unroll
    for (int i = 0; i < TURNS * 2; i++) {
      if (!holds(i / 2)) continue;
      float sine, cosine;
      rope_angle(frequencies + column(i / 2) + i % 2, position, sine, cosine);
      sine = rounded<Type>(sine * factor), cosine = rounded<Type>(cosine * factor);
      int at = i / 2 * 4 + i % 2;
      float a = x[at], b = x[at + 2];
      x[at] = rounded<Type>(rounded<Type>(a * cosine) - rounded<Type>(b * sine));
      x[at + 2] = rounded<Type>(rounded<Type>(b * cosine) + rounded<Type>(a * sine));
    }
  }

  // As HeadPairedRope in ops/head_ops.cuh.
  DEV void paired_rope(const float* frequencies, float factor, int position, Pairing pairing) {
    auto lowest = [](int i) { return i / 4 * 2 * LANES + i / 2 % 2 * (D / 2) + i % 2; };  // the column of lane 0
    const TokenHead before = *this;
#pragma unroll
    for (int i = 0; i < TURNS * 4; i++) {
      if (!pairing.turns(lowest(i))) continue;
      u32 own = lowest(i) + 2 * lane_index(), partner = pairing.partner(own), place = partner % (D / 2);
      float other = before.x[i ^ 1], sine, cosine;
#pragma unroll
      for (int j = 0; j < TURNS * 4; j++) {
        if (pairing.distance == 1 || !pairing.turns(lowest(j))) continue;
        float offered = from_lane(before.x[j], place / 2 % LANES);
        if (place / (2 * LANES) * 4 + partner / (D / 2) * 2 + place % 2 == j) other = offered;
      }
      if (!holds(i / 4) || !pairing.turns(own)) continue;
      pairing.factors(frequencies, factor, position, own, sine, cosine);
      x[i] = rounded<Type>(rounded<Type>(x[i] * rounded<Type>(cosine)) + rounded<Type>(other * rounded<Type>(sine)));
    }
  }
};
