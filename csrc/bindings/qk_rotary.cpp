#if defined(USE_CUDA)

#include "bindings/operands.h"
#include "rotary/qk.h"

namespace apex::bindings {
namespace {

using Optional = std::optional<Tensor>;

// Checks 4-D operands against the queries, and fills in the problem.
class Reader {
 public:
  Reader(const char* op, const Tensor& q, int64_t heads_at)
      : operands(op, q), type_(q.scalar_type()), heads_at_(heads_at) {
    operands.require(q.dim() == 4 && (heads_at == 1 || heads_at == 2), "4-D queries, with heads in dimension 1 or 2");
    operands.require(q.size(3) <= rotary::kMaxChannels, "heads of at most 2048 channels");
    problem.dtype = dtype_of(q);
    problem.batch = q.size(0);
    problem.positions = q.size(3 - heads_at);
    problem.channels = static_cast<int>(q.size(3));
  }

  void read_rotation(const Tensor& cosines, const Tensor& sines, int64_t width, bool adjacent, bool per_pair,
                     bool negated) {
    operands.require(width >= 0 && width % 2 == 0 && width <= problem.channels, "an even width that fits a head");
    operands.require(cosines.dim() == 4 && have_same_shape_and_dtype(cosines, sines), "two 4-D tables alike");
    const int64_t batch = cosines.size(0), positions = cosines.size(3 - heads_at_);
    operands.require((batch == 1 || batch == problem.batch) && (positions == 1 || positions == problem.positions) &&
                         cosines.size(heads_at_) == 1 && cosines.size(3) >= (per_pair ? width / 2 : width),
                     "tables that broadcast over the heads, and are wide enough");
    problem.cosines = heads_of(cosines, "cosines");
    problem.sines = heads_of(sines, "sines");
    problem.table_dtype = dtype_of(cosines);
    problem.width = static_cast<int>(width);
    problem.adjacent = adjacent;
    problem.per_pair = per_pair;
    problem.negated = negated;
  }

  void read_norm(std::optional<double> eps, double offset) {
    operands.require(!eps || problem.channels <= rotary::kMaxNormedChannels, "normed heads of at most 256 channels");
    problem.normed = eps.has_value();
    problem.eps = static_cast<float>(eps.value_or(0.0));
    problem.offset = static_cast<float>(offset);
  }

  // After `read_norm`. `saved` is given in backward alone.
  void read_side(int which, const Optional& source, const Optional& target, const Optional& weight,
                 const Optional& saved = {}, const Optional& grad_weight = {}) {
    operands.require(source.has_value() == target.has_value(), "an output for each input");
    operands.require(!weight || (source && problem.normed), "a norm for a weight");
    operands.require(!grad_weight || weight, "a weight for its gradient");
    if (!source) return;
    operands.require(source->dim() == 4 && source->scalar_type() == type_ && source->size(0) == problem.batch &&
                         source->size(3 - heads_at_) == problem.positions && source->size(3) == problem.channels &&
                         source->size(heads_at_) <= INT32_MAX / 2,
                     "keys like the queries, but for their number of heads");
    operands.require(have_same_shape_and_dtype(*source, *target), "an output like its input");
    rotary::Side& side = problem.sides[which];
    side.heads = static_cast<int>(source->size(heads_at_));
    side.source = heads_of(*source, "an input");
    side.target = heads_of(*target, "an output");
    side.weight = operands.any_array(weight, "a weight", problem.channels);
    side.grad_weight = operands.any_array(grad_weight, "a weight's gradient", problem.channels);
    if (!problem.backward || !problem.normed) return;
    operands.require(saved && have_same_shape_and_dtype(*source, *saved), "the norm's input, like its gradient");
    side.saved = heads_of(*saved, "the norm's input");
  }

  void launch() const {
    launch_on(operands.device(), [&](Stream stream) { return rotary::rotate_qk(problem, stream); });
  }

  const Operands operands;
  rotary::QkProblem problem = {};

 private:
  rotary::Heads heads_of(const Tensor& tensor, const char* name) const {
    const auto sizes = tensor.sizes(), strides = tensor.strides();
    operands.require(sizes[3] <= 1 || strides[3] == 1 || tensor.numel() == 0, "adjacent channels");
    // A dimension of size 1 is broadcast, and its stride must not be taken for misalignment.
    const auto stride = [&](int64_t dim) { return sizes[dim] > 1 ? strides[dim] : 0; };
    return {operands.data(tensor, name), stride(0), stride(3 - heads_at_), stride(heads_at_)};
  }

  ScalarType type_;
  int64_t heads_at_;
};

void qk_rotary_forward(Tensor q, Optional k, Tensor cosines, Tensor sines, Optional q_weight, Optional k_weight,
                       Tensor q_output, Optional k_output, int64_t width, int64_t heads_at, bool adjacent,
                       bool per_pair, bool negated, std::optional<double> eps, double offset) {
  Reader reader("qk_rotary_forward", q, heads_at);
  reader.read_rotation(cosines, sines, width, adjacent, per_pair, negated);
  reader.read_norm(eps, offset);
  reader.read_side(0, q, q_output, q_weight);
  reader.read_side(1, k, k_output, k_weight);
  reader.launch();
}

void qk_rotary_backward(Tensor grad_q_output, Optional grad_k_output, Optional q, Optional k, Tensor cosines,
                        Tensor sines, Optional q_weight, Optional k_weight, Tensor grad_q, Optional grad_k,
                        Optional grad_q_weight, Optional grad_k_weight, Optional partials, int64_t width,
                        int64_t heads_at, bool adjacent, bool per_pair, bool negated, std::optional<double> eps,
                        double offset) {
  Reader reader("qk_rotary_backward", grad_q_output, heads_at);
  rotary::QkProblem& problem = reader.problem;
  problem.backward = true;
  reader.read_rotation(cosines, sines, width, adjacent, per_pair, negated);
  reader.read_norm(eps, offset);
  reader.read_side(0, grad_q_output, grad_q, q_weight, q, grad_q_weight);
  reader.read_side(1, grad_k_output, grad_k, k_weight, k, grad_k_weight);
  if (grad_q_weight || grad_k_weight) {
    reader.operands.require(partials && partials->dim() == 3 && partials->size(0) > 0, "partials [slabs, 2, channels]");
    problem.slabs = partials->size(0);
    problem.partials = reader.operands.floats(*partials, "partials", problem.slabs * 2 * problem.channels);
  }
  reader.launch();
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(apex, CUDA, library) {
  library.impl("qk_rotary_forward", TORCH_BOX(&qk_rotary_forward));
  library.impl("qk_rotary_backward", TORCH_BOX(&qk_rotary_backward));
}

}  // namespace apex::bindings

#endif
