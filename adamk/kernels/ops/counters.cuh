// Tells the host of a plugin's step. The PyTorch version, which takes three kernels, is in runtime/plugins/counters.py.
//
// The host's words are only written, since a read would wait for PCIe. So the count has a copy on the device.
#pragma once
#include "core/basics.cuh"

template <class Args> DEV void record_step(const Args& args) {
  if (lane_index()) return;
  u32 fault = read_only<u32>(args.fault);
  u64 steps = ++*reinterpret_cast<u64*>(args.steps);
  store(args.host_steps, steps);
  if (!fault) return;
  store(args.host_fault, fault);
  fence_for_peers();
  end_context(STOPPED);
}
