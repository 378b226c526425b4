// Instructions that a wave executes together. This follows scheduler.cc in one translation unit.
// The lane layouts are those of the PTX ISA's sections on ldmatrix and on mma's m16n8 shapes.

namespace {

struct Exchange {
  unsigned value, mask, result;
};

struct MatrixLoad {
  const void* row;
  unsigned* words;
  int count;
  bool transposed;
};

struct MatrixProduct {
  float* c;
  const unsigned *a, *b;
  int type;
};

void execute_shuffle() {
  for (int lane = 0; lane < kLanes; ++lane) {
    Exchange& own = operands_of<Exchange>(lane);
    own.result = operands_of<Exchange>(lane ^ own.mask).value;
  }
}

void execute_vote() {
  unsigned any = 0;
  for (int lane = 0; lane < kLanes; ++lane) any |= operands_of<Exchange>(lane).value;
  for (int lane = 0; lane < kLanes; ++lane) operands_of<Exchange>(lane).result = any;
}

void execute_ldmatrix() {
  for (int lane = 0; lane < kLanes; ++lane) {
    const MatrixLoad& own = operands_of<MatrixLoad>(lane);
    for (int matrix = 0; matrix < own.count; ++matrix) {
      const auto element = [&](int row, int column) -> unsigned {
        const void* start = operands_of<MatrixLoad>(8 * matrix + row).row;
        return static_cast<const unsigned short*>(start)[column];
      };
      const int group = lane / 4, pair = lane % 4 * 2;
      own.words[matrix] = own.transposed ? element(pair, group) | element(pair + 1, group) << 16
                                         : element(group, pair) | element(group, pair + 1) << 16;
    }
  }
}

// `type` is as in elements.cuh. TF32 ignores the low 13 bits.
float decode(unsigned word, int half, int type) {
  const unsigned short bits = word >> 16 * half;
  if (type == 2) return __builtin_bit_cast(_Float16, bits);
  return __builtin_bit_cast(float, type == 1 ? unsigned(bits) << 16 : word & ~0x1fffu);
}

void execute_mma() {
  const int type = operands_of<MatrixProduct>(0).type, per_word = type == 0 ? 1 : 2;
  float a[16][16], b[8][16];
  for (int lane = 0; lane < kLanes; ++lane) {
    const MatrixProduct& own = operands_of<MatrixProduct>(lane);
    for (int half = 0; half < per_word; ++half) {
      const int k = lane % 4 * per_word + half, group = lane / 4;
      for (int i = 0; i < 4; ++i)
        a[group + i % 2 * 8][k + i / 2 * 4 * per_word] = decode(own.a[i], half, type);
      for (int i = 0; i < 2; ++i) b[group][k + i * 4 * per_word] = decode(own.b[i], half, type);
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) {
      float& c = operands_of<MatrixProduct>(lane).c[i];
      double sum = c;
      for (int k = 0; k < 8 * per_word; ++k)
        sum += double(a[lane / 4 + i / 2 * 8][k]) * b[lane % 4 * 2 + i % 2][k];
      c = sum;
    }
  }
}

}  // namespace

extern "C" {

unsigned shuffle_xor(unsigned value, int mask) {
  Exchange operands = {value, unsigned(mask)};
  join_wave(execute_shuffle, &operands);
  return operands.result;
}

bool any_lane(bool holds) {
  Exchange operands = {holds};
  join_wave(execute_vote, &operands);
  return operands.result;
}

void sync_lanes() {
  join_wave([] {}, nullptr);
}

void emulate_ldmatrix(char* row, unsigned* words, int count, bool transposed) {
  check_access(row, 16);
  MatrixLoad operands = {row, words, count, transposed};
  join_wave(execute_ldmatrix, &operands);
}

void emulate_mma(float* c, const unsigned* a, const unsigned* b, int type) {
  MatrixProduct operands = {c, a, b, type};
  join_wave(execute_mma, &operands);
}
}
