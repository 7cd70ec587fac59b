// The passes that apply a rule. They own unscaling, trust ratios, master weights and rounding, for every rule.
#pragma once

#include "core/multi_tensor.h"
#include "core/random.h"
#include "optim/codes.h"
#include "optim/rounding.h"

namespace apex::optim {

// The companion is either the parameter's int16 remainder, or a tensor that receives a copy of the result.
// An absent parameter counts as zeros.
enum Column { kGrad, kParam, kCompanion, kFirstState };

// One tile's operands, after the rule has run on them.
template <int kLanes, int kStates>
struct Proposal {
  Lanes<kLanes> grad, param, direction, state[kStates];
};

// With kCoded the state is in 8 bits, and `encode_state` stores it.
template <class Rule, bool kCoded = false>
struct RulePass : PassDefaults {
  static constexpr int kStateColumns = ((1 << Rule::kStates) - 1) << kFirstState;
  static constexpr int kCodedColumns = kCoded ? kStateColumns : 0;
  // With one, stochastic rounding falls from 99% of the floor to 89% on an H100.
  static constexpr int kPacksPerThread = 2;
  float grad_factor, step;
  Rule rule;

  APEX_HD explicit RulePass(ArgumentReader& in) : grad_factor(in.number()), step(in.number()), rule(in, step) {}

  APEX_HD static bool has_remainder(const Row& row) { return row.format[kCompanion] == Format::kBits16; }

  template <class Tile>
  APEX_HD static auto fetch_state(const Tile& tile, int column) {
    if constexpr (kCoded) {
      return tile.fetch_codes(column);
    } else {
      return tile.fetch(column);
    }
  }

  template <class Tile>
  APEX_HD Proposal<Tile::kLanes, Rule::kStates> propose(const Tile& tile) const {
    const auto grad = tile.fetch(kGrad);
    const auto param = tile.fetch(kParam);
    decltype(fetch_state(tile, 0)) state[Rule::kStates];
    typename Tile::Fetched remainder{};
    APEX_UNROLL
    for (int k = 0; k < Rule::kStates; ++k) state[k] = fetch_state(tile, kFirstState + k);
    if (has_remainder(tile.row)) remainder = tile.fetch(kCompanion);

    Proposal<Tile::kLanes, Rule::kStates> next;
    next.grad = grad.values();
    next.param = param.values();
    if constexpr (kCoded) {
      decode_state(state, next.state);
    } else {
      APEX_UNROLL
      for (int k = 0; k < Rule::kStates; ++k) next.state[k] = state[k].values();
    }
    if (has_remainder(tile.row)) {
      const auto low = remainder.values();
      APEX_UNROLL
      for (int lane = 0; lane < Tile::kLanes; ++lane) next.param[lane] = join_parts(next.param[lane], low[lane]);
    }
    APEX_UNROLL
    for (int lane = 0; lane < Tile::kLanes; ++lane) {
      float element[Rule::kStates];
      APEX_UNROLL
      for (int k = 0; k < Rule::kStates; ++k) element[k] = next.state[k][lane];
      next.grad[lane] *= grad_factor;
      next.direction[lane] = rule(next.param[lane], next.grad[lane], element);
      APEX_UNROLL
      for (int k = 0; k < Rule::kStates; ++k) next.state[k][lane] = element[k];
    }
    return next;
  }
};

// param -= lr * ratio * direction. The ratio is that of two given norms, or 1 if either is zero.
template <class Rule, bool kCoded = false>
struct Update : RulePass<Rule, kCoded> {
  static constexpr int kUsualColumns = 1 << kGrad | 1 << kParam | RulePass<Rule, kCoded>::kStateColumns;
  // On an H100, Adam with bf16 moments reaches 72% of the floor with one, 89% with four and 92% with eight.
  static constexpr int kNarrowTiles = 8;
  // With codes beside fp32 weights, it reaches 91% with one and 97% with two.
  static constexpr int kWideTiles = kCoded ? 2 : 1;
  float rate;
  bool store_grad, stochastic_param, stochastic_state;
  uint32_t noise_key;

  APEX_HD explicit Update(ArgumentReader& in) : RulePass<Rule, kCoded>(in), rate(in.number()) {
    const float param_norm = in.number();
    const float direction_norm = in.number();
    if (param_norm != 0 && direction_norm != 0) rate *= param_norm / direction_norm;
    store_grad = in.flag();
    stochastic_param = in.flag();
    stochastic_state = in.flag();
    const int32_t seed = static_cast<int32_t>(in.number());
    const uint32_t step_key = random_bits(mix(static_cast<uint32_t>(seed)), bits_of(this->step));
    const float first_row = in.number();  // of this table, in the caller's lists
    noise_key = random_bits(step_key, static_cast<uint32_t>(first_row) + static_cast<uint32_t>(in.row));
  }

  template <class Tile>
  APEX_HD static void store(Tile& tile, int column, Lanes<Tile::kLanes> values, bool stochastic, uint32_t key) {
    if (stochastic && tile.row.format[column] == Format::kBFloat16) {
      APEX_UNROLL
      for (int lane = 0; lane < Tile::kLanes; ++lane) {
        values[lane] = round_stochastically(values[lane], random_bits(key, tile.index(lane)));
      }
    }
    tile.store(column, values);
  }

  template <class Tile>
  APEX_HD void operator()(Tile& tile) const {
    const auto next = this->propose(tile);
    if (store_grad) tile.store(kGrad, next.grad);
    if constexpr (!kCoded) {
      APEX_UNROLL
      for (int k = 0; k < Rule::kStates; ++k) {
        store(tile, kFirstState + k, next.state[k], stochastic_state, random_bits(noise_key, kFirstState + k));
      }
    }

    Lanes<Tile::kLanes> param;
    APEX_UNROLL
    for (int lane = 0; lane < Tile::kLanes; ++lane) param[lane] = next.param[lane] - rate * next.direction[lane];
    if (this->has_remainder(tile.row)) {
      Lanes<Tile::kLanes> remainder;
      APEX_UNROLL
      for (int lane = 0; lane < Tile::kLanes; ++lane) {
        remainder[lane] = remainder_part(param[lane]);
        param[lane] = rounded_part(param[lane]);
      }
      tile.store(kCompanion, remainder);
    } else if (tile.row.data[kCompanion] != tile.row.data[kParam]) {
      tile.store(kCompanion, param);
    }
    store(tile, kParam, param, stochastic_param, noise_key);
    // Last, when registers are free.
    if constexpr (kCoded) encode_state(tile, kFirstState, next.state, random_bits(noise_key, kFirstState));
  }
};

// The norms of the parameter and of the direction that an Update would take, with nothing written. Running the rule
// twice moves no more bytes than storing the state here would, and needs no buffer for the direction.
template <class Rule>
struct Rehearse : RulePass<Rule> {
  static constexpr int kNorms = 2;

  APEX_HD explicit Rehearse(ArgumentReader& in) : RulePass<Rule>(in) {}

  template <class Tile>
  APEX_HD void operator()(Tile& tile) const {
    const auto next = this->propose(tile);
    tile.reduce(0, next.param);
    tile.reduce(1, next.direction);
  }
};

// Advances the state and leaves the direction in the companion column; the parameter stays.
template <class Rule>
struct StoreDirection : RulePass<Rule> {
  APEX_HD explicit StoreDirection(ArgumentReader& in) : RulePass<Rule>(in) {}

  template <class Tile>
  APEX_HD void operator()(Tile& tile) const {
    const auto next = this->propose(tile);
    APEX_UNROLL
    for (int k = 0; k < Rule::kStates; ++k) tile.store(kFirstState + k, next.state[k]);
    tile.store(kCompanion, next.direction);
  }
};

}  // namespace apex::optim
