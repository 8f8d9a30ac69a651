// Ops on one value, under the names that the graph gives them. They run in float32 in a projection's epilogue.
#pragma once
#include "core/basics.cuh"

constexpr float LOG2_E = 1.4426950408889634f;

DEV float op_add(float a, float b) { return a + b; }
DEV float op_mul(float a, float b) { return a * b; }
DEV float op_scale(float x, float factor) { return x * factor; }
DEV float op_learned_scale(float x, float factor) { return x * factor; }
DEV float op_row_scale(float factor, float x) { return x * factor; }
// An overflow must not come out as a finite 0 or 1.
DEV float op_sigmoid(float x) { return quotient(1.f, 1.f + power_of_two(-LOG2_E * x)) + (x - x); }
DEV float op_silu(float x) { return quotient(x, 1.f + power_of_two(-LOG2_E * x)); }
DEV float op_gelu(float x) { return 0.5f * x * (1.f + erff(0.70710678f * x)); }
// (1 + tanh(y)) / 2 is the sigmoid of 2 y.
DEV float op_gelu_tanh(float x) { return quotient(x, 1.f + power_of_two(-LOG2_E * 1.59576912f * (x + 0.044715f * x * x * x))); }
// An overflow must not come out as a finite 1.
DEV float op_tanh(float x) { return tanhf(x) + (x - x); }
// A NaN must not come out as 0.
DEV float op_relu2(float x) { return x < 0.f ? 0.f : x * x; }
// A NaN must not come out as the limit.
DEV float op_clamped_swiglu(float gate, float up, float alpha, float limit) {
  gate = gate > limit ? limit : gate, up = up > limit ? limit : up < -limit ? -limit : up;
  return (up + 1.f) * quotient(gate, 1.f + power_of_two(-LOG2_E * alpha * gate));
}
