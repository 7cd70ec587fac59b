#include "group_norm/hold_plan.h"

#include <algorithm>
#include <numeric>

namespace apex::group_norm {
namespace {

constexpr int kWarpSize = 32, kPackBytes = 16, kSectorBytes = 32, kLineBytes = 128;
constexpr int kReservedBytes = 1024;  // of shared memory, by the hardware for each block
constexpr int kMostGroups = 128;      // in a bundle, so that each has a thread

// Below these sizes, a block spends more on combining than on its share.
constexpr int kSmallBundleBytes = 16 << 10, kLeastShareBytes = 12 << 10;

// The thresholds come from timing UNets' and VAEs' shapes on Hopper. They affect speed and rounding only.
struct Planner {
  const Problem& problem;
  const HoldingKernel& kernel;
  const Card& card;

  int group_size() const { return problem.channels / problem.groups; }
  int64_t clusters(int groups) const { return problem.samples * (problem.groups / groups); }
  int most_blocks() const { return static_cast<int>(std::min<int64_t>(card.cluster_blocks, problem.max_slabs)); }
  int most_channels() const { return problem.channels_last ? kWarpSize * kernel.pack_size : kMostHoldingThreads / 4; }
  int64_t cluster_bytes() const { return int64_t{card.cluster_blocks} * card.shared_bytes; }

  // What a bundle of so many groups takes of one pixel, and of all tensors.
  int64_t pixel_bytes(int groups) const { return int64_t{groups} * group_size() * (kPackBytes / kernel.pack_size); }
  int64_t bytes(int groups) const { return pixel_bytes(groups) * problem.pixels * kernel.tensors; }
  int64_t all_bytes() const { return problem.samples * bytes(problem.groups); }

  // What a cluster cannot hold must stay in L2, beside the rest of every other cluster's. Channels-last bundles share
  // lines, so they fill it sooner, and narrow ones soonest.
  bool fits(int groups) const {
    const int64_t of_one_tensor = bytes(groups) / kernel.tensors;
    if (!problem.channels_last) return of_one_tensor <= cluster_bytes() * 5 / 4;
    const bool roomy = kernel.tensors == 1 && pixel_bytes(groups) >= 2 * kSectorBytes;
    return of_one_tensor <= (roomy ? cluster_bytes() * 3 / 4 : cluster_bytes() * 5 / 16);
  }

  // Channels-last, a bundle is whole packs of each pixel, and memory serves a whole line of each best.
  int choose_groups() const {
    const int least = problem.channels_last ? kernel.pack_size / std::gcd(group_size(), kernel.pack_size) : 1;
    const int most = std::min({problem.groups, kMostGroups, most_channels() / group_size()});
    int groups = least;
    for (int wider = 2 * least; wider <= most; wider += least) {
      if (problem.groups % wider != 0) continue;
      const bool needed = problem.channels_last && pixel_bytes(groups) < kSectorBytes;
      const bool better = bytes(wider) <= kSmallBundleBytes ||
                          (problem.channels_last && pixel_bytes(groups) < kLineBytes && fits(wider));
      const int64_t blocks = clusters(wider) * std::clamp<int64_t>(bytes(wider) / kLeastShareBytes, 1, most_blocks());
      if (!needed && !(better && 2 * blocks >= 3 * card.multiprocessors)) break;
      groups = wider;
    }
    return groups;
  }

  // Two blocks on each multiprocessor. A cluster stays within one part of the card, so large ones leave gaps.
  bool is_one_wave(int groups, int blocks) const {
    return 8 * clusters(groups) * blocks <= (blocks <= 2 ? 16 : 14) * card.multiprocessors;
  }

  // One wave for what the card can about hold at once, since a second would be mostly idle. Otherwise three blocks or
  // more on a multiprocessor, so that some read while others combine or write.
  int choose_blocks(int groups) const {
    const int64_t card_bytes = int64_t{card.multiprocessors} * card.shared_bytes;
    const bool one_wave = is_one_wave(groups, 1) && all_bytes() / kernel.tensors <= card_bytes * 11 / 10;
    int blocks = 1;
    for (const int more : {2, 3, 4, 6, 8, 12, 16}) {
      if (!one_wave && more % 3 == 0) continue;
      const bool spreads = is_one_wave(groups, more) && bytes(groups) / more >= kLeastShareBytes;
      const bool too_large = !one_wave && bytes(groups) / blocks > card.shared_bytes * 45 / 100;
      if (more > most_blocks() || !(spreads || too_large)) break;
      blocks = more;
    }
    return blocks;
  }

  // The three steps spread even a single group over the card.
  bool leaves_card_idle(int64_t all_blocks, int64_t share) const {
    return (10 * all_blocks < 7 * card.multiprocessors && share > card.shared_bytes * 3 / 10) ||
           (4 * all_blocks < card.multiprocessors && share > 2 * kLeastShareBytes);
  }

  void set_threads(HoldPlan& plan, int about) const {
    if (problem.channels_last) {
      plan.columns = plan.channels / kernel.pack_size;
      plan.steps = static_cast<int>(problem.pixels);
      plan.span = static_cast<int>(ceil_div(plan.steps, plan.blocks));
      plan.lanes = std::max(about / plan.columns, kernel.pack_size);
    } else {
      constexpr int kStepsInLine = kLineBytes / kPackBytes;
      plan.columns = plan.channels;
      plan.steps = static_cast<int>(problem.pixels / kernel.pack_size);
      plan.span = static_cast<int>(ceil_div(plan.steps, plan.blocks * kStepsInLine)) * kStepsInLine;
      const int most_lanes = std::min(plan.span, std::min(kMostHoldingThreads, about * 4 / 3) / plan.columns);
      plan.lanes = 2;
      while (2 * plan.lanes <= most_lanes) plan.lanes *= 2;
    }
    plan.threads = static_cast<int>(ceil_div(plan.columns * plan.lanes, kWarpSize)) * kWarpSize;
    plan.depth = static_cast<int>(ceil_div(plan.span, plan.lanes));
    plan.rows = static_cast<int>(ceil_div(problem.channels_last ? plan.threads : plan.lanes, kWarpSize));
  }

  // Sizes the rings for so many blocks on a multiprocessor. False if they would be too short for the copies under way.
  bool set_slots(HoldPlan& plan, int resident) const {
    const int tables = kPackBytes + (plan.channels + 2 * plan.groups) * 2 * static_cast<int>(sizeof(float)) +
                       (plan.rows * plan.channels + plan.groups * plan.blocks) * kernel.sum_bytes;  // as in hold.cuh
    const int room = (card.shared_bytes + kReservedBytes) / resident / kLineBytes * kLineBytes - kReservedBytes;
    const int slot_bytes = plan.threads * kernel.tensors * kPackBytes;
    plan.slots = std::min(plan.depth, (room - tables) / slot_bytes);
    plan.shared_bytes = plan.slots * slot_bytes + tables;
    return plan.slots >= std::min(plan.depth, kernel.steps_ahead);
  }

  std::optional<HoldPlan> plan() const {
    HoldPlan plan = {};
    plan.groups = choose_groups();
    plan.bundles = problem.groups / plan.groups;
    plan.channels = plan.groups * group_size();
    if (plan.channels > most_channels() || !fits(plan.groups)) return std::nullopt;
    plan.blocks = choose_blocks(plan.groups);
    const int64_t all_blocks = clusters(plan.groups) * plan.blocks, share = bytes(plan.groups) / plan.blocks;
    if (leaves_card_idle(all_blocks, share) || all_blocks > INT32_MAX) return std::nullopt;

    const int64_t packs = share / kernel.tensors / kPackBytes;
    const int threads = packs <= 128 * 22 ? 128 : packs <= 256 * 40 ? 256 : kMostHoldingThreads;
    if (problem.channels_last && threads == kMostHoldingThreads) return std::nullopt;  // too many rows to combine
    set_threads(plan, threads);
    plan.streaming = all_bytes() > card.l2_bytes;
    // More blocks on a multiprocessor are worth reading a third of each share again from L2.
    const bool one_wave = is_one_wave(plan.groups, plan.blocks);
    const int wanted =
        one_wave ? 2 : static_cast<int>(std::clamp<int64_t>(ceil_div(card.shared_bytes * 7 / 5, share), 3, 8));
    for (int resident = std::min(wanted, kernel.resident_threads / plan.threads); resident > 0; --resident) {
      if (set_slots(plan, resident)) return plan;
    }
    return std::nullopt;
  }
};

}  // namespace

std::optional<HoldPlan> plan_to_hold(const Problem& problem, const HoldingKernel& kernel, const Card& card) {
  return Planner{problem, kernel, card}.plan();
}

}  // namespace apex::group_norm
