// adamk/kernels/core/ptx.cuh for the host, over the stand-in GPU in machine.h.
#pragma once
#include <math.h>

#include <bit>

#include "machine.h"

#define DEV inline
#define TABLE const
#define GLOBAL_TABLE const
// A launch has one struct for each rank, and runs them all together.
#define KERNEL(name, threads)                                                                              \
  static void name(const Args& args);                                                                      \
  extern "C" void launch(const Args* args, int sms, int count, int smem_bytes, unsigned seed, int ranks) { \
    static const Args* shared_args;                                                                        \
    shared_args = args, machine::body = [] { name(shared_args[machine::current->rank]); };                 \
    machine::require(count == threads, "the block has the wrong size");                                    \
    machine::run(ranks, sms, count, smem_bytes, seed);                                                     \
  }                                                                                                        \
  static void name(const Args& args)

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
struct uint2 { u32 x, y; };
struct uint4 { u32 x, y, z, w; };
using machine::current;
using machine::Mail;
using machine::require;

DEV int thread_index() { return current->thread; }
DEV int sm_index() { return current->sm; }
DEV void note_phase() { current->phase++; }

template <class T> DEV T* shared(int offset) {
  // A product works out each warp's first byte, also where a narrow tile leaves the warp no unit to read.
  // Up to 16 warps have units of up to 192 bytes.
  int unread = __is_same(T, char) ? 16 * 192 : 0;
  require(offset >= 0 && offset + sizeof(T) <= current->block->shared.size() + unread, "shared memory is overrun");
  require(offset % sizeof(T) == 0, "a shared address is not aligned");
  return reinterpret_cast<T*>(current->block->shared.data() + offset);
}

template <class T> DEV T& global(u64 address) {
  require(address % sizeof(T) == 0, "a global address is not aligned");
  return *reinterpret_cast<T*>(address);
}

template <class T> DEV T& noted(u64 address, bool writes) {
  machine::note(address, sizeof(T), current->sm, current->phase, writes);
  return global<T>(address);
}

DEV int opaque(int x) { return x; }
DEV u64 opaque_address(u64 x) { return x; }
DEV u32 as_bits(float x) { return std::bit_cast<u32>(x); }
DEV float as_float(u32 bits) { return std::bit_cast<float>(bits); }
DEV float quotient(float a, float b) { return a / b; }
DEV float exact_product(float a, float b) { return a * b; }
DEV void sine_cosine(float radians, float& sine, float& cosine) { sine = sinf(radians), cosine = cosf(radians); }
DEV float power_of_two(float x) { return exp2f(x); }
DEV float inverse_root(float x) { return 1 / sqrtf(x); }
DEV float larger_magnitude(float a, float b) { return a != a || b != b ? as_float(0x7fffffff) : fmaxf(fabsf(a), fabsf(b)); }
DEV u32 flip_and_mask(u32 x, u32 flip, u32 mask) { return (x ^ flip) & mask; }

DEV u32 chosen_bytes(u32 a, u32 b, u32 choice) {
  u32 chosen = 0;
  for (int i = 0; i < 4; i++) chosen |= ((a | (u64)b << 32) >> 8 * (choice >> 4 * i & 7) & 0xff) << 8 * i;
  return chosen;
}

// All these instructions deal their words to the lanes alike. `dot` multiplies two words.
template <class Sum, class Dot> void multiply_words(Sum (&c)[4], uint4 a, u32 b0, u32 b1, Dot dot) {
  struct Fragments { u32 a[4], b[2]; };
  Mail<Fragments> lanes({{a.x, a.y, a.z, a.w}, {b0, b1}});
  int lane = thread_index() % 32;
  for (int t = 0; t < 4; t++) {
    Fragments left = lanes[lane / 4 * 4 + t], right[2] = {lanes[lane % 4 * 8 + t], lanes[lane % 4 * 8 + 4 + t]};
    for (int i = 0; i < 4; i++)
      for (int k = 0; k < 2; k++) c[i] += dot(left.a[2 * k + i / 2], right[i % 2].b[k]);
  }
}

template <class Type> void multiply(float (&c)[4], uint4 a, u32 b0, u32 b1) {
  multiply_words(c, a, b0, b1, [](u32 x, u32 y) { return Type::low(x) * Type::low(y) + Type::high(x) * Type::high(y); });
}

DEV u32 swizzled_rows(int offset) { return offset / 16; }

// Each warp by itself. The swizzle is that of an address, as on the card.
template <class Type, int N> void multiply_in_warpgroup(float (&c)[N], uint4 a, u32 b) {
  require(current->multiplying && !current->needs_read_fence, "a warpgroup's product lacks a fence");
  for (int group = 0; group < N / 4; group++) {
    auto word = [&](int run) {
      int plain = (b + run) * 16 + (group * 8 + thread_index() % 32 / 4) * 128 + thread_index() % 4 * 4;
      return *shared<u32>(plain ^ (plain >> 7 & 7) << 4);
    };
    multiply<Type>(reinterpret_cast<float (&)[4]>(c[group * 4]), a, word(0), word(1));
  }
}

template <int N> DEV void begin_warpgroup_products(float (&)[N]) { current->multiplying = true; }
DEV void commit_warpgroup_products() { current->multiplying = false; }
template <int N> DEV void end_warpgroup_products(float (&)[N]) { require(!current->multiplying, "a warpgroup's product is not committed"); }
DEV void integer_mma(int (&c)[4], uint4 a, u32 b0, u32 b1) {
  multiply_words(c, a, b0, b1, [](u32 x, u32 y) {
    int sum = 0;
    for (int shift = 0; shift < 32; shift += 8) sum += (signed char)(x >> shift) * (signed char)(y >> shift);
    return sum;
  });
}

DEV u32 to_tf32(float x) { return x != x ? 0x7fffe000 : as_bits(x) + 0x1000 & ~0x1fff; }
DEV void tf32_mma(float (&c)[4], uint4 a, u32 b0, u32 b1) {
  multiply_words(c, a, b0, b1, [](u32 x, u32 y) { return as_float(x & ~0x1fff) * as_float(y & ~0x1fff); });
}

template <class Type> u32 pair_fma(u32 a, u32 b, u32 c) {
  return Type::pack(fmaf(Type::low(a), Type::low(b), Type::low(c)), fmaf(Type::high(a), Type::high(b), Type::high(c)));
}

struct Bf16 {
  static constexpr bool NARROW_RANGE = false;
  static constexpr int MANTISSA_BITS = 7, BIAS = 127;
  static u32 fma(u32 a, u32 b, u32 c) { return pair_fma<Bf16>(a, b, c); }
  static float low(u32 pair) { return as_float(pair << 16); }
  static float high(u32 pair) { return low(pair >> 16); }
  static u32 round(float x) { return x != x ? 0x7fff : (as_bits(x) + 0x7fff + (as_bits(x) >> 16 & 1)) >> 16; }
  static u32 pack(float low, float high) { return round(low) | round(high) << 16; }
  static void short_mma(float (&c)[4], u32 a0, u32 a1, u32 b) { mma(c, {a0, a1, 0, 0}, b, 0); }
  static void mma(float (&c)[4], uint4 a, u32 b0, u32 b1) { multiply<Bf16>(c, a, b0, b1); }
  template <int N> static void warpgroup_mma(float (&c)[N], uint4 a, u32 b) { multiply_in_warpgroup<Bf16>(c, a, b); }
};

struct Fp16 {
  static constexpr bool NARROW_RANGE = true;
  static constexpr int MANTISSA_BITS = 10, BIAS = 15;
  static u32 fma(u32 a, u32 b, u32 c) { return pair_fma<Fp16>(a, b, c); }
  static float low(u32 pair) {
    u32 magnitude = (pair & 0x7fff) << 13;
    float x = (pair & 0x7c00) == 0x7c00 ? as_float(magnitude | 0x7f800000) : as_float(magnitude) * 0x1p112f;
    return pair & 0x8000 ? -x : x;
  }
  static float high(u32 pair) { return low(pair >> 16); }
  static u32 round(float x) { return std::bit_cast<u16>((_Float16)x); }
  static u32 pack(float low, float high) { return round(low) | round(high) << 16; }
  static void short_mma(float (&c)[4], u32 a0, u32 a1, u32 b) { mma(c, {a0, a1, 0, 0}, b, 0); }
  static void mma(float (&c)[4], uint4 a, u32 b0, u32 b1) { multiply<Fp16>(c, a, b0, b1); }
  template <int N> static void warpgroup_mma(float (&c)[N], uint4 a, u32 b) { multiply_in_warpgroup<Fp16>(c, a, b); }
};

template <class Combine> u32 over_lanes(u32 mine, Combine combine) {
  Mail<u32> lanes(mine);
  u32 result = 0;
  for (int lane = 0; lane < 32; lane++) result = combine(result, lanes[lane]);
  return result;
}

DEV void sync_warp() { machine::meet(current->warp->meeting, 32); }
DEV u32 lane_total(u32 mine) { return over_lanes(mine, [](u32 a, u32 b) { return a + b; }); }
DEV int bit_count(u32 word) { return __builtin_popcount(word); }
DEV u32 lane_maximum(u32 mine) { return over_lanes(mine, [](u32 a, u32 b) { return a < b ? b : a; }); }
DEV u32 lane_union(u32 mine) { return over_lanes(mine, [](u32 a, u32 b) { return a | b; }); }
DEV u32 lanes_where(bool mine) { return lane_union(u32(mine) << thread_index() % 32); }
DEV bool any_lane(bool mine) { return lane_total(mine); }
template <class T> DEV T from_lane(T mine, int lane) { return Mail<T>(mine)[lane]; }
template <class T> DEV T from_partner(T mine, int distance) { return from_lane(mine, thread_index() ^ distance); }
template <class T> DEV T uniform(T x) { return require(from_lane(x, 0) == x, "a value differs between lanes"), x; }
DEV bool is_elected() { return sync_warp(), thread_index() % 32 == 0; }

DEV u32 transposed(u32 pair) {
  Mail<u32> lanes(pair);
  int row = thread_index() % 32 / 4, column = thread_index() % 4 * 2;
  auto at = [&](int r, int c) { return lanes[r * 4 + c / 2] >> c % 2 * 16 & 0xffff; };
  return at(column, row) | at(column + 1, row) << 16;
}

template <bool TRANSPOSED> DEV uint4 shared_matrices(int row) {
  shared<uint4>(row);
  Mail<int> rows(row);
  int own = thread_index() % 32 / 4, pair = thread_index() % 4 * 2;
  auto at = [&](int matrix, int r, int c) -> u32 { return *shared<u16>(rows[matrix * 8 + (TRANSPOSED ? c : r)] + (TRANSPOSED ? r : c) * 2); };
  auto word = [&](int matrix) { return at(matrix, own, pair) | at(matrix, own, pair + 1) << 16; };
  return {word(0), word(1), word(2), word(3)};
}

template <int REGISTERS> DEV void yield_registers() {}
template <int REGISTERS> DEV void take_registers() {}
DEV void sync_block() { machine::meet(current->block->named[0], current->block->threads); }
template <int THREADS> DEV void sync_first() { machine::meet(current->block->named[1], THREADS); }

DEV machine::Barrier& barrier_at(int offset) { return current->block->barriers.at(offset); }
DEV void barrier_init(int barrier, int arrivals) { current->block->barriers[barrier] = {arrivals, arrivals}; }
DEV void barrier_arrive(int barrier) { barrier_at(barrier).frees = true, barrier_at(barrier).arrive(); }
DEV void barrier_arrive_expecting(int barrier, u32 bytes) { barrier_at(barrier).bytes += bytes, barrier_at(barrier).arrive(); }
DEV void barrier_arrive_after_copies(int barrier) { current->block->copies.push_back({0, 0, 0, &barrier_at(barrier)}); }
DEV void barrier_await_copies(int barrier) { barrier_at(barrier).pending++, barrier_arrive_after_copies(barrier); }

template <bool HOPPER> DEV bool barrier_passed(int barrier, u32 parity) {
  if (barrier_at(barrier).phase % 2 == parity) return machine::poll(), false;
  current->needs_fence |= barrier_at(barrier).frees, current->needs_read_fence = true;
  return true;
}

// The target turns to NaN at once, so a page that is refilled while in use shows.
DEV void start_copy(int to, u64 from, u32 bytes, machine::Barrier* barrier) {
  require(bytes && bytes % 16 == 0, "a copy's size is not a multiple of 16");
  shared<uint4>(to + bytes - 16);
  std::memset(shared<uint4>(to), 0xff, bytes);
  current->block->copies.push_back({shared<char>(to), &global<uint4>(from), bytes, barrier, current->sm, current->phase});
}

DEV u64 evict_first_policy() { return 0; }
DEV void fence_before_async_access() { current->needs_fence = current->needs_read_fence = false; }

DEV void fence_before_bulk_reads() {}

DEV void bulk_copy(int to, u64 from, u32 bytes, int barrier, u64 = 0) {
  require(!current->needs_fence, "a bulk copy may overtake reads of its target");
  start_copy(to, from, bytes, &barrier_at(barrier));
}

DEV void bulk_prefetch(u64, u32, u64) {}
DEV void async_copy(int to, u64 from, u64 = 0) { start_copy(to, from, 16, nullptr); }

DEV void commit_copies() {
  current->committed++;
  current->block->copies.push_back({0, 0, 0, &current->groups});
}

template <int NEWEST> DEV void wait_for_copies() {
  while (current->committed - current->groups.phase > NEWEST) machine::poll();
}

template <class T> DEV T read_only(u64 address) { return noted<T>(address, false); }
template <class T> DEV void store(u64 address, T value) { noted<T>(address, true) = value; }
DEV void prefetch(u64) {}
DEV void store_relaxed(u64 address, u32 word) { store(address, word); }
DEV void store_relaxed_4(u64 address, uint4 words) { store(address, words); }
DEV void store_half_relaxed(u64 address, u16 half) { store(address, half); }
DEV u32 load_relaxed(u64 address) { return machine::poll(), noted<u32>(address, false); }
DEV uint2 load_relaxed_2(u64 address) { return machine::poll(), noted<uint2>(address, false); }
DEV uint4 load_relaxed_4(u64 address) { return machine::poll(), noted<uint4>(address, false); }

DEV u32 load_acquiring(u64 address) { return load_relaxed(address); }
DEV void add_releasing(u64 address, u32 n) { global<u32>(address) += n; }
DEV void fence() {}
DEV u32 atomic_add(u64 address, u32 n) { return (global<u32>(address) += n) - n; }
DEV void atomic_set_if_zero(u64 address, u32 word) { global<u32>(address) = global<u32>(address) ?: word; }
DEV void atomic_maximum(u64 address, u64 key) { global<u64>(address) = std::max(global<u64>(address), key); }

DEV u64 atomic_take(u64 address) {
  u64 key = global<u64>(address);
  return global<u64>(address) = 0, key;
}

template <class T> DEV void send(u64 address, T value) {
  current->block->link->push_back([&to = global<T>(address), value] { to = value; });
}

DEV void store_to_peer(u64 address, u32 word) { send(address, word); }
DEV u32 load_from_peer(u64 address) { return load_relaxed(address); }
DEV void store_key_to_peer(u64 address, u64 key) { send(address, key); }
DEV u64 load_key_from_peer(u64 address) { return machine::poll(), global<u64>(address); }
DEV void fence_for_peers() { machine::deliver(*current->block->link); }

DEV void end_context(const char* message) { std::fprintf(stderr, "%s\n", message); }

DEV void sleep_ns(u32) { machine::poll(); }
DEV u32 cycles() { return machine::poll(), machine::rounds * 500; }
DEV u32 nanoseconds() { return machine::rounds * 100; }
DEV u32 microseconds() { return machine::rounds; }
