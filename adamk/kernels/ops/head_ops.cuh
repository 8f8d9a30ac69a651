// The ops that attention applies to a head of q, k or v: HeadKind for each kind. It is constructed from the head and
// the op's device arguments, and fetches what it needs then, before the head has arrived.
#pragma once
#include "ops/head_vector.cuh"
#include "ops/positions.cuh"

template <int D, class Type> struct HeadScale {
  float factor;

  DEV HeadScale(const HeadVector<D>&, float factor) : factor(factor) {}

  DEV void operator()(HeadVector<D>& head) const {
#pragma unroll
    for (auto& pair : head.x) pair[0] *= factor, pair[1] *= factor;
  }
};

template <int D, class Type> using HeadPositionScale = HeadScale<D, Type>;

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

template <int D, class Type> struct HeadPlainRmsNorm {
  float epsilon;

  DEV HeadPlainRmsNorm(const HeadVector<D>&, float epsilon) : epsilon(epsilon) {}

  DEV void operator()(HeadVector<D>& head) const {
    float total = 0;
#pragma unroll
    for (auto& pair : head.x) total += pair[0] * pair[0] + pair[1] * pair[1];
    HeadScale<D, Type>(head, inverse_root(sum_over_lanes(total) * (1.f / D) + epsilon))(head);
  }
};

template <int D, class Type> struct HeadRope {
  using Head = HeadVector<D>;
  float sines[Head::PAIRS], cosines[Head::PAIRS];

  DEV HeadRope(const Head& head, const float* frequencies, float scale, int position) {
#pragma unroll
    for (int pair = 0; pair < Head::PAIRS; pair++) {
      rope_angle(frequencies + head.column(pair, 0), position, sines[pair], cosines[pair]);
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

// Any other pairs than those that a lane holds: each column fetches its partner from another lane.
template <int D, class Type> struct HeadPairedRope {
  using Head = HeadVector<D>;
  static constexpr int COUNT = 2 * Head::PAIRS;
  Pairing pairing;
  u32 zero;  // Columns that seem to depend on the position are not worked out early, to be held in registers.
  float sines[COUNT], cosines[COUNT];

  // Whether any lane's number i is turned.
  DEV bool reaches(int i) const { return pairing.turns(i / 2 * LANES + i % 2 * Head::HALF); }

  DEV HeadPairedRope(const Head& head, const float* frequencies, float scale, int position, Pairing pairing) : pairing(pairing), zero((u32)position >> 31) {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
      if (reaches(i)) pairing.factors(frequencies, scale, position, head.column(i / 2, i % 2) + zero, sines[i], cosines[i]);
  }

  DEV void operator()(Head& head) const {
    const Head before = head;
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      if (!reaches(i)) continue;
      u32 column = head.column(i / 2, i % 2) + zero, partner = pairing.partner(column), place = partner % Head::HALF;
      float other = 0;
#pragma unroll
      for (int j = 0; j < COUNT; j++) {
        if (pairing.distance == 1 ? j != i : !reaches(j)) continue;
        float offered = from_lane(before.x[j / 2][j % 2], place % LANES);
        if (place / LANES * 2 + partner / Head::HALF == j) other = offered;
      }
      if (head.owns(i / 2) && pairing.turns(column)) head.x[i / 2][i % 2] = before.x[i / 2][i % 2] * cosines[i] + other * sines[i];
    }
  }
};
