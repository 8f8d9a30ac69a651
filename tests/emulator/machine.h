// A stand-in GPU for tests. Every thread is a fiber; a seeded scheduler interleaves warps and delays copies.
// It checks a kernel's logic and protocol. Memory ordering and speed can be checked only on a real card.
#pragma once
#include <setjmp.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <set>
#include <unordered_map>
#include <vector>

namespace machine {

inline void require(bool condition, const char* what) {
  if (!condition) std::fprintf(stderr, "emulator: %s\n", what), std::abort();
}

struct Barrier {
  int expected, pending;
  long bytes = 0;
  unsigned phase = 0;
  bool frees = false;  // whether it tells that reads are over, rather than that copies have landed

  void settle() {
    if (pending == 0 && bytes == 0) pending = expected, phase++;
  }
  void arrive() { pending--, settle(); }
};

struct Rendezvous {
  int arrived = 0;
  unsigned generation = 0;
};

// Accesses to global memory within `watched`, in order, for each two bytes. A phase's read is left out if the same phase
// on the same SM has read those bytes since they were last written. Loaders are in phase -1, and all their reads count.
struct Access {
  long long address, sm, phase, writes;
};

inline std::vector<std::pair<long long, long long>> watched;
inline std::vector<Access> accesses;
inline std::unordered_map<long long, std::set<std::pair<int, int>>> readers;

inline void note(long long address, int bytes, int sm, int phase, bool writes) {
  for (auto [begin, end] : watched)
    for (long long at = address; begin <= at && at < end && at < address + bytes; at += 2) {
      if (writes) readers.erase(at);
      if (writes || phase < 0 || readers[at].emplace(sm, phase).second) accesses.push_back({at, sm, phase, writes});
    }
}

extern "C" inline __attribute__((used)) void watch(const long long* bounds, int count) {
  watched.clear(), accesses.clear(), readers.clear();
  for (int i = 0; i < count; i++) watched.emplace_back(bounds[2 * i], bounds[2 * i + 1]);
}

extern "C" inline __attribute__((used)) const Access* logged(long long* count) { return *count = accesses.size(), accesses.data(); }

struct Copy {
  char* to;
  const void* from;
  unsigned bytes;
  Barrier* barrier;  // gets the bytes, or if there are none, an arrival
  int sm = 0, phase = 0;
};

// A rank's stores on their way to its peers. Only a fence orders them.
using Link = std::vector<std::function<void()>>;

inline void deliver(Link& link) {
  for (auto& store : link) store();
  link.clear();
}

inline void deliver_some(Link& link, std::mt19937& random) {
  std::erase_if(link, [&](auto& store) { return random() % 16 == 0 && (store(), true); });
}

struct Block {
  int threads;
  Link* link;
  std::vector<char> shared;
  std::map<int, Barrier> barriers;
  std::deque<Copy> copies;
  Rendezvous named[2];
};

struct Warp {
  Rendezvous meeting;
  unsigned long long mail[2][32][3];
};

struct Fiber {
  static constexpr int STACK_BYTES = 96 * 1024;
  std::unique_ptr<char[]> stack{new char[STACK_BYTES]};
  jmp_buf resume;
  Rendezvous* awaited = nullptr;
  unsigned generation = 0;
  bool started = false, ended = false, polling = false;
  Barrier groups{1, 1};  // a phase for each group of copies that has landed
  unsigned committed = 0;
  bool needs_fence = false;  // before its next bulk copy
  bool needs_read_fence = false, multiplying = false;  // before and within a warpgroup's products
  int thread, sm, rank, phase = -1;
  Block* block;
  Warp* warp;
};

inline Fiber* current;
inline jmp_buf scheduler;
inline unsigned rounds;
inline void (*body)();

inline void leave() {
  if (!_setjmp(current->resume)) _longjmp(scheduler, 1);
}

// Lets every other warp have a turn first.
inline void poll() { current->polling = true, leave(); }

inline void meet(Rendezvous& place, int threads) {
  if (++place.arrived == threads) return place.arrived = 0, (void)place.generation++;
  current->awaited = &place, current->generation = place.generation;
  leave();
}

// Every lane's `mine`, once all 32 have brought theirs.
template <class T> struct Mail {
  unsigned long long (*slots)[3];

  explicit Mail(T mine) : slots(current->warp->mail[current->warp->meeting.generation % 2]) {
    static_assert(sizeof(T) <= sizeof(*slots));
    std::memcpy(slots[current->thread % 32], &mine, sizeof(T));
    meet(current->warp->meeting, 32);
  }

  T operator[](int lane) const {
    T theirs;
    std::memcpy(&theirs, slots[lane % 32], sizeof(T));
    return theirs;
  }
};

inline void resume(Fiber& fiber) {
  current = &fiber;
  if (_setjmp(scheduler)) return;
  if (fiber.started) _longjmp(fiber.resume, 1);
  fiber.started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fiber.stack.get(), context.uc_stack.ss_size = Fiber::STACK_BYTES;
  makecontext(&context, +[] { body(), current->ended = true, _longjmp(scheduler, 1); }, 0);
  setcontext(&context);
}

inline void land(Block& block, std::mt19937& random) {
  for (size_t n = random() % 4 ? random() % (block.copies.size() + 1) : 0; n--; block.copies.pop_front()) {
    Copy& copy = block.copies.front();
    if (copy.bytes) std::memcpy(copy.to, copy.from, copy.bytes), note((long long)copy.from, copy.bytes, copy.sm, copy.phase, false);
    if (copy.barrier && copy.bytes) copy.barrier->bytes -= copy.bytes, copy.barrier->settle();
    else if (copy.barrier) copy.barrier->arrive();
  }
}

// Runs one warp until each lane polls, ends or waits for other warps, or for a few sweeps at most.
inline int run_warp(Fiber* lanes, int sweeps) {
  int ended = 0;
  for (int i = 0; i < 32; i++) lanes[i].polling = false;
  for (bool moved = true; moved && sweeps--;) {
    moved = false;
    for (Fiber* fiber = lanes; fiber < lanes + 32; fiber++) {
      if (fiber->ended || fiber->polling || (fiber->awaited && fiber->awaited->generation == fiber->generation)) continue;
      fiber->awaited = nullptr, moved = true;
      resume(*fiber);
      ended += fiber->ended;
    }
  }
  return ended;
}

inline void run(int ranks, int sms_of_one, int threads, int smem_bytes, unsigned seed) {
  int sms = ranks * sms_of_one;
  std::mt19937 random(seed);
  std::vector<Link> links(ranks);
  std::vector<Block> blocks(sms);
  std::vector<Warp> warps(sms * threads / 32);
  std::vector<Fiber> fibers(sms * threads);
  std::vector<unsigned> eagerness;  // some warps lag throughout, which opens the races that fair turns would hide
  for (Block& block : blocks) block.threads = threads, block.shared.assign(smem_bytes, '\xff');  // NaN in every float type
  for (size_t i = 0; i < warps.size(); i++) eagerness.push_back(random() % 8 ? 6 : 1);
  for (int i = 0; i < sms; i++) blocks[i].link = &links[i / sms_of_one];
  for (int i = 0; i < sms * threads; i++) {
    fibers[i].thread = i % threads, fibers[i].sm = i / threads % sms_of_one, fibers[i].rank = i / threads / sms_of_one;
    fibers[i].block = &blocks[i / threads], fibers[i].warp = &warps[i / 32];
  }
  std::vector<unsigned> stopped_until(ranks);  // now and then a whole rank stands still, and the others get as far as they can
  rounds = 0;
  for (int alive = sms * threads; alive; rounds++) {
    require(rounds < 200000, "the kernel hangs");
    for (Block& block : blocks) land(block, random);
    for (int rank = 0; ranks > 1 && rank < ranks; rank++) {
      deliver_some(links[rank], random);
      if (stopped_until[rank] <= rounds && random() % 400 == 0) stopped_until[rank] = rounds + random() % 600;
    }
    for (size_t i = 0; i < warps.size(); i++)
      if (stopped_until[fibers[i * 32].rank] <= rounds && random() % 8 < eagerness[i]) alive -= run_warp(&fibers[i * 32], 1 + random() % 64);
  }
  for (Link& link : links) deliver(link);
}

}  // namespace machine
