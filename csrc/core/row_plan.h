// How the row kernels share a matrix among threads. A row that is too long for its threads' registers is cut into
// tiles. Within a tile, neighbouring threads make neighbouring accesses.
#pragma once

#include <stdint.h>

#include <initializer_list>

#include "core/launch.h"

namespace apex {

constexpr int kMaxRowThreads = 512;

// Elements that a thread holds. Read singly, each takes a whole register, whatever its type.
APEX_HD constexpr int elements_per_thread(int access_width) { return access_width == 1 ? 16 : 32; }

// Where a thread needs several accesses for eight elements, this many neighbours take turns over a run of columns,
// so that each access is both coalesced and at a constant offset from the first.
APEX_HD constexpr int lanes_per_run(int access_width) { return access_width == 8 ? 1 : access_width == 4 ? 8 : 32; }

inline bool are_aligned(std::initializer_list<const void*> buffers) {
  uintptr_t address_bits = 0;
  for (const void* buffer : buffers) address_bits |= reinterpret_cast<uintptr_t>(buffer);
  return address_bits % 16 == 0;
}

// Elements per access: 16 bytes of the held type if every row starts on such a boundary, else 4 elements, else 1.
inline int access_width(int64_t width, int element_size, std::initializer_list<const void*> buffers) {
  if (!are_aligned(buffers) || width % 4 != 0) return 1;
  return element_size == 2 && width % 8 == 0 ? 8 : 4;
}

struct RowPlan {
  int threads_per_row;  // a power of two up to a warp, or whole warps
  int rows_per_block;   // a power of two
  int tile_width;
  int tiles;
};

// Thread counts, in whole warps.
struct RowPolicy {
  int block_threads;  // to which short rows fill a block
  int max_threads;    // for a row of one tile
  int tile_threads;   // for a longer one
};

// The fewest threads, from `least` on, that a row can have.
constexpr int threads_for(int64_t needed, int least) {
  if (needed > 32) return static_cast<int>(ceil_div(needed, 32)) * 32;
  while (least < needed) least *= 2;
  return least;
}

constexpr RowPlan plan_rows(int64_t width, int access_width, RowPolicy policy) {
  const int held = elements_per_thread(access_width);
  const int64_t tiles = width <= held * policy.max_threads ? 1 : ceil_div(width, held * policy.tile_threads);
  const int64_t needed = ceil_div(width, tiles * held);
  int threads = threads_for(needed, lanes_per_run(access_width));
  // Four neighbours read 64 bytes at once, so short rows are spread over that many if they can be.
  while (threads < 4 && threads * access_width < width) threads *= 2;
  int rows = 1;
  while (tiles == 1 && 2 * rows * threads <= policy.block_threads) rows *= 2;
  return {threads, rows, threads * held, static_cast<int>(ceil_div(width, threads * held))};
}

// What the kernels rely on, checked where the library is built.
constexpr bool plans_are_sound(int access_width, int max_threads) {
  for (int64_t width = 1; width < int64_t{1} << 36; width += 1 + width / 3) {
    const RowPlan plan = plan_rows(width, access_width, {128, max_threads, 128});
    const int threads = plan.threads_per_row * plan.rows_per_block;
    const int64_t covered = int64_t{plan.tiles} * plan.tile_width;
    if (threads % 32 != 0 || threads > max_threads || plan.threads_per_row % lanes_per_run(access_width) != 0)
      return false;
    if (covered < width || covered - plan.tile_width >= width || (plan.tiles > 1 && plan.tiles > width / 1024))
      return false;
  }
  return true;
}
static_assert(plans_are_sound(8, 1024) && plans_are_sound(4, kMaxRowThreads));
static_assert(plans_are_sound(1, kMaxRowThreads) && plans_are_sound(1, 224));

}  // namespace apex
