// Every instruction that C++ cannot spell. No other file holds assembly or a CUDA built-in, so a host
// version of this one file runs the same kernels on a CPU (tests/emulator/).
#pragma once

#define DEV __device__ __forceinline__
#define TABLE __constant__ const
#define GLOBAL_TABLE __device__ const
#define KERNEL(name, threads) \
  extern "C" __global__ void __launch_bounds__(threads, 1) name(const __grid_constant__ Args args)

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
extern __shared__ __align__(1024) char shared_memory[];
#else
extern __shared__ __align__(128) char shared_memory[];
#endif

DEV int thread_index() { return threadIdx.x; }
DEV int sm_index() { return blockIdx.x; }
DEV void note_phase() {}  // for the host version, which logs what each phase reads and writes
template <class T> DEV T* shared(int offset) { return reinterpret_cast<T*>(shared_memory + offset); }
DEV u32 shared_address(int offset) { return (u32)__cvta_generic_to_shared(shared_memory) + offset; }

// Hides how x was made, so that constants added to it stay in the instructions that use it. The compiler otherwise
// folds each into a value of its own, and keeps them all in registers across the loop over layers.
DEV int opaque(int x) {
  asm("" : "+r"(x));
  return x;
}

DEV u64 opaque_address(u64 x) {
  asm("" : "+l"(x));
  return x;
}

// ---- numbers ----

DEV u32 as_bits(float x) { return __float_as_uint(x); }
DEV float as_float(u32 bits) { return __uint_as_float(bits); }
DEV float quotient(float a, float b) { return __fdividef(a, b); }
DEV float exact_product(float a, float b) { return __fmul_rn(a, b); }  // never fused into an addition
DEV void sine_cosine(float radians, float& sine, float& cosine) { __sincosf(radians, &sine, &cosine); }

DEV float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// NaN if either is.
DEV float larger_magnitude(float a, float b) {
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(fabsf(a)), "f"(fabsf(b)));
  return a;
}

// Each hex digit of `choice` names a byte: 0 to 3 of a, 4 to 7 of b.
DEV u32 chosen_bytes(u32 a, u32 b, u32 choice) { return __byte_perm(a, b, choice); }

// (x ^ flip) & mask in one instruction, which the compiler does not find for two constants.
DEV u32 flip_and_mask(u32 x, u32 flip, u32 mask) {
  asm("lop3.b32 %0, %0, %1, %2, 0x28;" : "+r"(x) : "r"(flip), "r"(mask));
  return x;
}

// Every word holds four signed bytes.
DEV void integer_mma(int (&c)[4], uint4 a, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// TF32 has float32's range, and the precision of fp16.
DEV u32 to_tf32(float x) {
  u32 word;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(x));
  return word;
}

// Every word holds one TF32.
DEV void tf32_mma(float (&c)[4], uint4 a, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

DEV float inverse_root(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

#define MMA(type)                                                                                             \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, " \
      "{%0,%1,%2,%3};"                                                                                        \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                        \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))

// The same over 8 columns of A.
#define SHORT_MMA(type)                                                                                        \
  asm("mma.sync.aligned.m16n8k8.row.col.f32." type "." type ".f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a0), "r"(a1), "r"(b))

// Names rows of 128 bytes that are swizzled: the 16-byte run i of row r lies at i ^ r % 8. Adding 1 moves on by a run.
DEV u32 swizzled_rows(int offset) { return shared_address(offset) % (1 << 18) / 16 + (1 << 16); }

// Four warps bring 16 rows of A each. B is 16 columns of 2 * N swizzled rows. Only sm_90a has it.
#define WARPGROUP_MMA(type)                                                                                                   \
  static_assert(N == 8 || N == 16, "B has 16 or 32 rows");                                                                    \
  if constexpr (N == 8)                                                                                                       \
    asm volatile("{.reg .b64 b; mov.b64 b, {%12, 0x40000040}; wgmma.mma_async.sync.aligned.m64n16k16.f32." type "." type      \
                 " {%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9,%10,%11}, b, 1, 1, 1, 0;}"                                               \
                 : FOUR_SUMS(0), FOUR_SUMS(4) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b));                              \
  else                                                                                                                        \
    asm volatile("{.reg .b64 b; mov.b64 b, {%20, 0x40000040}; wgmma.mma_async.sync.aligned.m64n32k16.f32." type "." type      \
                 " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, {%16,%17,%18,%19}, b, 1, 1, 1, 0;}"               \
                 : FOUR_SUMS(0), FOUR_SUMS(4), FOUR_SUMS(8), FOUR_SUMS(12) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b))
#define FOUR_SUMS(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])

// Keeps the compiler from moving any other use of the sums across this place.
template <int N> DEV void pin_sums(float (&c)[N]) {
#pragma unroll
  for (float& sum : c) asm volatile("" : "+f"(sum)::"memory");
}

// Between these two, the products run by themselves, and nothing else may touch their operands.
template <int N> DEV void begin_warpgroup_products(float (&c)[N]) {
  pin_sums(c);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEV void commit_warpgroup_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all that were committed.
template <int N> DEV void end_warpgroup_products(float (&c)[N]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin_sums(c);
}

// Rounds once, and keeps subnormals.
#define PAIR_FMA(type) \
  asm("fma.rn." type "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c)); \
  return a

// A 16-bit type. Two values share a word, the first in its low half.
struct Bf16 {
  static constexpr bool NARROW_RANGE = false;
  static constexpr int MANTISSA_BITS = 7, BIAS = 127;
  static DEV u32 fma(u32 a, u32 b, u32 c) { PAIR_FMA("bf16"); }
  static DEV float low(u32 pair) { return as_float(pair << 16); }
  static DEV float high(u32 pair) { return as_float(pair & 0xffff0000u); }
  static DEV void mma(float (&c)[4], uint4 a, u32 b0, u32 b1) { MMA("bf16"); }
  static DEV void short_mma(float (&c)[4], u32 a0, u32 a1, u32 b) { SHORT_MMA("bf16"); }
  template <int N> static DEV void warpgroup_mma(float (&c)[N], uint4 a, u32 b) { WARPGROUP_MMA("bf16"); }

  static DEV u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
};

struct Fp16 {
  static constexpr bool NARROW_RANGE = true;
  static constexpr int MANTISSA_BITS = 10, BIAS = 15;
  static DEV u32 fma(u32 a, u32 b, u32 c) { PAIR_FMA("f16"); }
  static DEV float high(u32 pair) { return low(pair >> 16); }
  static DEV void mma(float (&c)[4], uint4 a, u32 b0, u32 b1) { MMA("f16"); }
  static DEV void short_mma(float (&c)[4], u32 a0, u32 a1, u32 b) { SHORT_MMA("f16"); }
  template <int N> static DEV void warpgroup_mma(float (&c)[N], uint4 a, u32 b) { WARPGROUP_MMA("f16"); }

  static DEV float low(u32 pair) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((u16)pair));
    return x;
  }

  static DEV u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
};

#if __CUDA_ARCH__ >= 890
#define CONVERTS_FP8
// The word's two low bytes, as a pair of fp16.
DEV u32 converted_fp8(u32 word) {
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(word) : "h"((u16)word));
  return word;
}
#endif

// ---- within a warp; all 32 lanes call these together ----

DEV void sync_warp() { __syncwarp(); }
DEV bool any_lane(bool mine) { return __any_sync(~0u, mine); }
DEV u32 lanes_where(bool mine) { return __ballot_sync(~0u, mine); }
DEV u32 lane_union(u32 mine) { return __reduce_or_sync(~0u, mine); }
DEV u32 lane_total(u32 mine) { return __reduce_add_sync(~0u, mine); }
DEV int bit_count(u32 word) { return __popc(word); }
DEV u32 lane_maximum(u32 mine) { return __reduce_max_sync(~0u, mine); }
template <class T> DEV T from_lane(T mine, int lane) { return __shfl_sync(~0u, mine, lane); }
template <class T> DEV T from_partner(T mine, int distance) { return __shfl_xor_sync(~0u, mine, distance); }

// For a value that all lanes have. The compiler then knows so, and works on it once for the warp.
template <class T> DEV T uniform(T x) { return from_lane(x, 0); }

// True in one lane. From Hopper on.
DEV bool is_elected() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// Transposes an 8 x 8 matrix of 16-bit values; lane i holds columns 2 * (i % 4) and the next, of row i / 4.
DEV u32 transposed(u32 pair) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

#define LOAD_MATRICES(order)                                                      \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" order ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(shared_address(row)) : "memory")

// Four such matrices from shared memory. Lane i gives the offset of row i % 8 of matrix i / 8.
template <bool TRANSPOSED> DEV uint4 shared_matrices(int row) {
  uint4 v;
  if constexpr (TRANSPOSED) LOAD_MATRICES(".trans");
  else LOAD_MATRICES("");
  return v;
}

// ---- within a block ----

DEV void sync_block() { __syncthreads(); }
template <int THREADS> DEV void sync_first() { asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory"); }

// Each warp of a warpgroup calls one of these, to have so many registers a thread. Only sm_90a has them.
template <int REGISTERS> DEV void yield_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }
template <int REGISTERS> DEV void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }

// Barriers and copy targets are offsets into shared memory.
DEV void barrier_init(int barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

DEV void barrier_arrive(int barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

#define BARRIER_POLL(kind, parity)                                                                           \
  asm volatile("{.reg .pred p; mbarrier." kind ".parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}" \
               : "=r"(done) : "r"(shared_address(barrier)), "r"(parity) : "memory")

// Whether the phase of this parity has ended. From Hopper on, the poll may sleep briefly until it does.
template <bool HOPPER> DEV bool barrier_passed(int barrier, u32 parity) {
  u32 done;
#if __CUDA_ARCH__ >= 900
  if constexpr (HOPPER) BARRIER_POLL("try_wait", parity);
  else BARRIER_POLL("test_wait", parity);
#else
  // For these cards, ptxas keeps a register through the whole kernel for each poll whose parity is not a constant.
  // Asking about both phases costs less than a branch.
  BARRIER_POLL("test_wait", 1);
  u32 odd_done = done;
  BARRIER_POLL("test_wait", 0);
  if (parity) done = odd_done;
#endif
  return done;
}

// ---- global to shared memory: Hopper's bulk copies ----

DEV u64 evict_first_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

DEV void barrier_arrive_expecting(int barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
               : "memory");
}

// A barrier does not order a bulk copy after earlier reads of its target, nor a warpgroup's reads after the 16-byte copies
// that it counted, unless this stands between the two.
DEV void fence_before_async_access() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Nor does a counter order it after the stores that were counted.
DEV void fence_before_bulk_reads() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// For these cards, a copy that might go to another block is a call into the driver, which reserves gigabytes of stack
// for it. Every NVRTC that knows them accepts shared::cta here, but one before 12.8 does not.
#if __CUDA_ARCH__ >= 1200
#define BULK_TARGET "shared::cta"
#else
#define BULK_TARGET "shared::cluster"
#endif

DEV void bulk_copy(int to, u64 from, u32 bytes, int barrier, u64 policy) {
  asm volatile("cp.async.bulk." BULK_TARGET ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(barrier)), "l"(policy) : "memory");
}

// For bytes that other SMs read too, which should stay in L2.
DEV void bulk_copy(int to, u64 from, u32 bytes, int barrier) {
  asm volatile("cp.async.bulk." BULK_TARGET ".global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(barrier)) : "memory");
}

DEV void bulk_prefetch(u64 from, u32 bytes, u64 policy) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(from), "r"(bytes), "l"(policy) : "memory");
}

// ---- global to shared memory: Ampere's 16-byte copies ----

DEV void async_copy(int to, u64 from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

DEV void barrier_arrive_after_copies(int barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}

DEV void async_copy(int to, u64 from, u64 policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "l"(policy) : "memory");
}

// Unlike `barrier_arrive_after_copies`, it is not one of the arrivals that the barrier was set up for.
DEV void barrier_await_copies(int barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}

DEV void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int NEWEST> DEV void wait_for_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(NEWEST) : "memory"); }

// ---- global memory ----

// For data that no launch of this kernel changes while it runs.
template <class T> DEV T read_only(u64 address) { return __ldg(reinterpret_cast<const T*>(address)); }
template <class T> DEV void store(u64 address, T value) { __stcg(reinterpret_cast<T*>(address), value); }
DEV void prefetch(u64 address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Relaxed accesses go to L2, where all SMs agree. Each 32-bit word is read or written whole.
DEV void store_relaxed(u64 address, u32 word) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(address), "r"(word) : "memory");
}

DEV void store_relaxed_4(u64 address, uint4 v) {
  asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(address), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
}

DEV void store_half_relaxed(u64 address, u16 half) {
  asm volatile("st.relaxed.gpu.global.u16 [%0], %1;" ::"l"(address), "h"(half) : "memory");
}

DEV u32 load_relaxed(u64 address) {
  u32 word;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(word) : "l"(address) : "memory");
  return word;
}

DEV uint2 load_relaxed_2(u64 address) {
  uint2 v;
  asm volatile("ld.relaxed.gpu.global.v2.u32 {%0,%1}, [%2];" : "=r"(v.x), "=r"(v.y) : "l"(address) : "memory");
  return v;
}

DEV uint4 load_relaxed_4(u64 address) {
  uint4 v;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(address) : "memory");
  return v;
}

DEV u32 load_acquiring(u64 address) {
  u32 word;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(word) : "l"(address) : "memory");
  return word;
}

DEV void add_releasing(u64 address, u32 n) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(address), "r"(n) : "memory");
}

DEV void fence() { __threadfence(); }
DEV u32 atomic_add(u64 address, u32 n) { return atomicAdd(reinterpret_cast<u32*>(address), n); }
DEV void atomic_set_if_zero(u64 address, u32 word) { atomicCAS(reinterpret_cast<u32*>(address), 0u, word); }
DEV void atomic_maximum(u64 address, u64 key) { atomicMax(reinterpret_cast<u64*>(address), key); }
DEV u64 atomic_take(u64 address) { return atomicExch(reinterpret_cast<u64*>(address), 0ull); }

// ---- between cards: stores go to a peer's memory, and loads read what a peer has stored in ours ----

DEV void store_to_peer(u64 address, u32 word) {
  asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(address), "r"(word) : "memory");
}

DEV u32 load_from_peer(u64 address) {
  u32 word;
  asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(word) : "l"(address) : "memory");
  return word;
}

DEV void store_key_to_peer(u64 address, u64 key) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(address), "l"(key) : "memory");
}

DEV u64 load_key_from_peer(u64 address) {
  u64 key;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(key) : "l"(address) : "memory");
  return key;
}

DEV void fence_for_peers() { __threadfence_system(); }

// ---- failure ----

// A failed assertion: the message is printed, and nothing that is queued behind this kernel runs.
DEV void end_context(const char* message) { __assertfail(message, "adamk", 0, "", 1); }

// ---- time ----

DEV void sleep_ns(u32 ns) { __nanosleep(ns); }

DEV u32 cycles() { return clock(); }

DEV u32 nanoseconds() {
  u32 ns;
  asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(ns));
  return ns;
}

// In units of 1,024 ns, wrapping after 73 minutes.
DEV u32 microseconds() {
  u64 ns;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns));
  return ns >> 10;
}
