// Packs a multi-tensor table in the ordinary case, where nothing needs converting, copying or explaining.
//
// A Tensor[] argument costs 0.4 us per tensor, more than the rest of an optimizer step. So Python hands over each
// tensor's `_cdata` instead. A handle points to exactly that word, and the stable ABI's getters do the rest. The ABI
// does not promise this layout: Python checks it with `_handle_word`, and otherwise packs the table itself.
#include <string.h>

#include "bindings/common.h"
#include "core/multi_tensor.h"

namespace apex::bindings {
namespace {

constexpr int64_t kCpu = -1;

int64_t handle_word(Tensor tensor) {
  int64_t word;
  memcpy(&word, tensor.get(), sizeof word);
  return word;
}

struct Operand {
  void* data;
  Format format;
  int64_t device, size;
  bool contiguous;
  AtenTensorHandle handle;
};

// Asked for only where a tensor is not contiguous: each getter is a tenth of the cost of packing.
struct Geometry {
  int64_t rank, *sizes, *strides;

  explicit Geometry(const Operand& operand) {
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_dim(operand.handle, &rank));
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_sizes(operand.handle, &sizes));
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_strides(operand.handle, &strides));
  }
};

struct Inspector {
  const int32_t strided = aoti_torch_layout_strided();
  const int32_t cpu = aoti_torch_device_type_cpu(), cuda = aoti_torch_device_type_cuda();
  const int32_t dtypes[5] = {aoti_torch_dtype_float32(), aoti_torch_dtype_float16(), aoti_torch_dtype_bfloat16(),
                             aoti_torch_dtype_int16(), aoti_torch_dtype_int8()};  // in the order of Format

  // False for a tensor that kernels cannot take, or whose storage has been shrunk beneath it.
  bool inspect(AtenTensorHandle tensor, int formats, Operand& out) const {
    int32_t layout, dtype, device_type, device_index;
    if (aoti_torch_get_layout(tensor, &layout) || layout != strided || aoti_torch_get_dtype(tensor, &dtype) ||
        aoti_torch_get_device_type(tensor, &device_type) || aoti_torch_get_device_index(tensor, &device_index) ||
        (device_type != cpu && device_type != cuda)) {
      return false;
    }
    out.device = device_type == cpu ? kCpu : device_index;
    int format = 0;
    while (format < formats && dtypes[format] != dtype) ++format;
    out.format = static_cast<Format>(format);
    int64_t offset, storage_bytes;
    if (format == formats || aoti_torch_get_numel(tensor, &out.size) ||
        aoti_torch_is_contiguous(tensor, &out.contiguous) || aoti_torch_get_storage_offset(tensor, &offset) ||
        aoti_torch_get_storage_size(tensor, &storage_bytes)) {
      return false;
    }
    out.handle = tensor;
    out.data = nullptr;
    if (out.size == 0) return true;
    const bool is_coded = out.format == Format::kCodes;
    const int bytes = is_coded ? 1 : size_of(out.format), alignment = is_coded ? 4 : bytes;
    return (offset + out.size) * bytes <= storage_bytes && !aoti_torch_get_data_ptr(tensor, &out.data) && out.data &&
           (reinterpret_cast<uintptr_t>(out.data) & (alignment - 1)) == 0;
  }
};

// Whether the elements fill their span of memory, with the dimensions in any order.
bool is_dense(const Operand& operand) {
  const Geometry shape(operand);
  int64_t span = 1;
  while (span < operand.size) {
    int64_t dim = 0;
    while (dim < shape.rank && (shape.sizes[dim] == 1 || shape.strides[dim] != span)) ++dim;
    if (dim == shape.rank) return false;
    span *= shape.sizes[dim];
  }
  return true;
}

bool pairs_in_memory_order(const Operand& first, const Operand& second) {
  if (first.contiguous && second.contiguous) return first.size == second.size;
  const Geometry a(first), b(second);
  if (a.rank != b.rank) return false;
  for (int64_t dim = 0; dim < a.rank; ++dim) {
    if (a.sizes[dim] != b.sizes[dim] || (a.sizes[dim] != 1 && a.strides[dim] != b.strides[dim])) return false;
  }
  return true;
}

// Codes are in row-major order, whatever the layout of the other tensors.
bool are_codes_for(const Operand& first, const Operand& codes) {
  return codes.format == Format::kCodes && first.contiguous && codes.contiguous &&
         codes.size == code_blocks(first.size) * (kCodeBlock + 4);
}

// A row's words are `stride` apart, one for each column in `column_mask`.
bool pack_row(const Inspector& inspector, int64_t* words, int64_t stride, int64_t column_mask, int64_t remainder_mask,
              int64_t code_mask, int64_t device, Row& row) {
  Operand first{}, operand{};
  int64_t seen = 0;
  for (int column = 0; column < kMaxColumns; ++column) {
    if (!(column_mask >> column & 1)) continue;
    const auto handle = reinterpret_cast<AtenTensorHandle>(words + seen * stride);
    const bool is_coded = code_mask >> column & 1;
    if (!inspector.inspect(handle, is_coded ? 5 : remainder_mask >> column & 1 ? 4 : 3, operand)) return false;
    if (seen++ == 0) {
      first = operand;
      if (!first.contiguous && !is_dense(first)) return false;
    }
    if (operand.device != device) return false;
    if (!(is_coded ? are_codes_for(first, operand) : pairs_in_memory_order(first, operand))) return false;
    row.data[column] = operand.data;
    row.format[column] = operand.format;
  }
  row.size = first.size;
  return true;
}

// Thousands of tensors' descriptors outgrow the cache, and each word is the address of one.
constexpr int64_t kAhead = 4;

void prefetch_row(const int64_t* words, int64_t stride, int64_t column_mask) {
  for (; column_mask; column_mask &= column_mask - 1, words += stride) {
    for (int byte = 0; byte < 256; byte += 64) APEX_PREFETCH(reinterpret_cast<const char*>(*words + byte));
  }
}

// The words come one column after another, and the table starts as zeros. A row that is not ordinary, or not on
// `device`, gets a size of -1. Returns whether there is none.
bool pack_table(int64_t words_address, int64_t count, int64_t column_mask, int64_t remainder_mask, int64_t code_mask,
                int64_t device, int64_t table_address) {
  auto* words = reinterpret_cast<int64_t*>(words_address);
  auto* rows = reinterpret_cast<Row*>(table_address);
  const Inspector inspector;
  bool all_ordinary = true;
  for (int64_t index = 0; index < count; ++index) {
    if (index + kAhead < count) prefetch_row(words + index + kAhead, count, column_mask);
    if (!pack_row(inspector, words + index, count, column_mask, remainder_mask, code_mask, device, rows[index])) {
      rows[index].size = -1;
      all_ordinary = false;
    }
  }
  return all_ordinary;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(apex, CompositeExplicitAutograd, m) {
  m.impl("_handle_word", TORCH_BOX(&handle_word));
  m.impl("_pack_table", TORCH_BOX(&pack_table));
}

}  // namespace apex::bindings
