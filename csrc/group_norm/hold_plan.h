// How clusters share a tensor out. Each takes a bundle: adjacent whole groups of one sample. Its blocks divide the
// pixels, and have `columns` × `lanes` threads as in walk.cuh.
#pragma once

#include <optional>

#include "group_norm/group_norm.h"

namespace apex::group_norm {

constexpr int kMostHoldingThreads = 512;  // in a block

struct HoldPlan {
  int bundles;           // in a sample
  int groups, channels;  // in a bundle
  int blocks;            // in a cluster
  int columns, lanes, threads;
  int steps, span;   // of a column: in all, and in one block
  int depth, slots;  // of a thread's steps: the most that it has, and that it can hold
  int rows;          // of sums for each channel, once warps have combined theirs
  int shared_bytes;
  bool streaming;  // L2 cannot keep the tensors, so what is finished with should leave it first
};

struct HoldingKernel {
  int pack_size;         // in elements
  int tensors;           // that it holds
  int sum_bytes;         // for one channel
  int steps_ahead;       // that a thread copies before their use
  int resident_threads;  // for which a multiprocessor has registers
};

struct Card {
  int multiprocessors, cluster_blocks;
  int shared_bytes;  // for one block
  int l2_bytes;
};

// Nothing if the three steps serve the problem better.
std::optional<HoldPlan> plan_to_hold(const Problem& problem, const HoldingKernel& kernel, const Card& card);

}  // namespace apex::group_norm
