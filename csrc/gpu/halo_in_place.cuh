// Stages a box through a prologue without holding its loads in registers, so that several tiles can
// be in flight. Each input is copied to a box of its own, and the result overwrites the first.
#pragma once

#include "halo.cuh"

namespace jaxdnn {

// All inputs but constants must be full tensors of the box's type, and a unit one vector.
template <class Config, class Program, int kBoxBytes>
struct StageInPlace {
  using Tile = Box<Config>;
  using Prologue = Pointwise<Program, Config::kVector>;
  using Place = typename Stage<Config, Program>::Place;
  static constexpr int kUnit = Tile::kUnit;
  static_assert(Config::kIsAsync && kUnit == Config::kVector);

  static constexpr int boxes_before(int input) {
    return input == 0 ? 0 : boxes_before(input - 1) + Program::input(input - 1).is_full();
  }

  template <int kInput>
  struct OneInput : Program {
    static constexpr Tensor input(int) { return Program::input(kInput); }
  };

  // Commits one batch of copies for each box.
  DEVICE void begin(const Buffers& buffers, const Place& place, u8* box) const {
    for_boxes([&](auto input, int offset) {
      Stage<Config, OneInput<decltype(input)::value>>().begin(
          buffers, {place.origin, place.channel, place.count}, box + offset);
    });
  }

  // This thread's copies must have arrived. It reads no others.
  DEVICE void apply(const Buffers& buffers, const Place& place, u8* box) const {
    if (!Tile::has_work() || (Config::kIsRagged && place.count <= 0)) return;
    const auto constants = Prologue::load_constants(buffers, place.channel);
#pragma unroll
    for (int pass = 0; pass < Tile::kPasses; ++pass) {
      const auto visit = Tile::visit(place.origin, pass);
      if (!visit.in_box) continue;
      typename Prologue::Loaded loaded;
      for_boxes([&](auto input, int offset) {
        load_words<Tile::kType, kUnit>(box + visit.offset + offset, 0,
                                       loaded.at[decltype(input)::value]);
      });
      const auto outputs = Prologue::apply(constants, loaded);
      // Outside the tensor the copy left zeros.
      if (visit.in_tensor) store_floats<Tile::kType, kUnit>(box + visit.offset, 0, outputs.at[0]);
    }
  }

 private:
  template <class Body>
  static DEVICE void for_boxes(Body&& body) {
    static_for<Program::kInputs>([&](auto input) {
      constexpr int kInput = decltype(input)::value, kOffset = boxes_before(kInput) * kBoxBytes;
      if constexpr (Program::input(kInput).is_full()) body(input, kOffset);
    });
  }
};

}  // namespace jaxdnn
