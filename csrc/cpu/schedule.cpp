#include "cpu/schedule.h"

#include <algorithm>
#include <atomic>
#include <vector>

#include "core/launch.h"

namespace apex::cpu {
namespace {

// Less than this is not worth waking a thread for.
constexpr int64_t kLeastPiece = 32768;
// Pieces grow beyond this many, which bounds the memory for their shares.
constexpr int64_t kMostPieces = 2048;

struct Piece {
  int64_t row, begin, end;
  double shares[kMaxNorms];
};

struct Job {
  const Kernel& kernel;
  const Row* rows;
  const Arguments& arguments;
  std::vector<Piece> pieces{};
  std::atomic<size_t> taken{0};
};

// Threads take pieces in turn, since tensors differ too much in size for a fixed split.
void work(void* context) {
  Job& job = *static_cast<Job*>(context);
  for (size_t next = job.taken++; next < job.pieces.size(); next = job.taken++) {
    Piece& piece = job.pieces[next];
    job.kernel.run(job.rows[piece.row], piece.row, piece.begin, piece.end, job.arguments, piece.shares);
  }
}

void write_norms(const Job& job, int64_t count) {
  for (int norm = 0; norm < job.kernel.norms; ++norm) {
    auto piece = job.pieces.begin();
    for (int64_t row = 0; row < count; ++row) {
      double total = 0;
      for (; piece != job.pieces.end() && piece->row == row; ++piece) {
        total = job.kernel.combine(total, piece->shares[norm]);
      }
      const float result = job.kernel.finish(total);
      job.arguments.norms[norm * count + row] = result;
      report_nonfinite(Lanes<1>{{result}}, job.arguments.nonfinite);
    }
  }
}

}  // namespace

void run(const Kernel& kernel, const Row* rows, int64_t count, const Arguments& arguments, ThreadPool pool) {
  Job job{kernel, rows, arguments};
  if (arguments.skip.at(0) == 0) {
    int64_t total = 0;
    for (int64_t row = 0; row < count; ++row) total += rows[row].size;
    const int64_t length = kLeastPiece * ceil_div(total, kLeastPiece * kMostPieces);
    for (int64_t row = 0; row < count; ++row) {
      for (int64_t begin = 0; begin < rows[row].size; begin += length) {
        job.pieces.push_back({row, begin, std::min(begin + length, rows[row].size), {}});
      }
    }
    if (total > kLeastPiece) {
      pool(work, &job);
    } else {
      work(&job);
    }
  }
  write_norms(job, count);
}

}  // namespace apex::cpu
