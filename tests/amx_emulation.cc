// AMX by Intel's definitions. What would fault on the hardware is recorded, and then skipped.
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <initializer_list>

namespace {
struct Configuration {
  uint8_t palette, start_row, reserved[14];
  uint16_t bytes[16];
  uint8_t rows[16];
};
thread_local Configuration shape;
thread_local uint8_t tiles[8][16][64];
std::atomic<const char*> fault;
std::atomic<bool> is_granted;
std::atomic<int64_t> products, configured_threads;

bool require(bool condition, const char* problem) {
  if (!condition) fault = problem;
  return condition;
}

bool is_usable(int t) {
  return require(is_granted, "Linux was not asked") &&
         require(shape.palette && t < 8 && shape.rows[t], "a tile is not configured") &&
         require(shape.bytes[t] % 4 == 0, "a row is no whole number of words");
}

template <typename Add>
void multiply(int c, int a, int b, Add add) {
  if (!is_usable(c) || !is_usable(a) || !is_usable(b)) return;
  if (!require(c != a && c != b && a != b, "a tile is used twice")) return;
  bool fit = shape.rows[c] == shape.rows[a] && shape.bytes[c] == shape.bytes[b] &&
             shape.bytes[a] / 4 == shape.rows[b];
  if (!require(fit, "the tiles' shapes do not fit")) return;
  products++;
  for (int m = 0; m < shape.rows[c]; m++)
    for (int k = 0; k < shape.rows[b]; k++)
      for (int n = 0; n < shape.bytes[c]; n += 4)
        add(&tiles[c][m][n], &tiles[a][m][4 * k], &tiles[b][k][n]);
}

template <typename T>
T get(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

float flushed(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? 0 : x; }

float widened(const uint8_t* from) {
  uint32_t bits = uint32_t{get<uint16_t>(from)} << 16;
  return flushed(get<float>(&bits));
}
}  // namespace

extern "C" {
int64_t emulated_syscall(int64_t number, int64_t request, int64_t state) {
  is_granted = number == 158 && request == 0x1023 && state == 18;
  return is_granted ? 0 : -1;
}

void emulated_ldtilecfg(const void* from) {
  auto given = get<Configuration>(from);
  bool is_valid = given.palette == 1 && !given.start_row;
  for (uint8_t byte : given.reserved) is_valid &= !byte;
  for (int t = 0; t < 16; t++) {
    is_valid &= given.rows[t] <= (t < 8 ? 16 : 0) && given.bytes[t] <= 64;
    is_valid &= !given.rows[t] == !given.bytes[t];
  }
  if (!require(is_valid, "the configuration is invalid")) return;
  configured_threads += !shape.palette;
  shape = given;
  std::memset(tiles, 0, sizeof tiles);
}

void emulated_tilerelease() {
  configured_threads -= shape.palette;
  shape = {};
}

void emulated_tilezero(int8_t t) {
  if (is_usable(t)) std::memset(tiles[t], 0, sizeof tiles[t]);
}

void emulated_tileloadd64(int8_t t, const char* from, int64_t pitch) {
  if (!is_usable(t)) return;
  std::memset(tiles[t], 0, sizeof tiles[t]);
  for (int r = 0; r < shape.rows[t]; r++) std::memcpy(tiles[t][r], from + r * pitch, shape.bytes[t]);
}

void emulated_tilestored64(int8_t t, char* to, int64_t pitch) {
  if (!is_usable(t)) return;
  for (int r = 0; r < shape.rows[t]; r++) std::memcpy(to + r * pitch, tiles[t][r], shape.bytes[t]);
}

void emulated_tdpbusd(int8_t c, int8_t a, int8_t b) {
  multiply(c, a, b, [](uint8_t* sum, const uint8_t* left, const uint8_t* right) {
    auto total = get<uint32_t>(sum);
    for (int i = 0; i < 4; i++) total += left[i] * static_cast<int8_t>(right[i]);
    std::memcpy(sum, &total, 4);
  });
}

void emulated_tdpbf16ps(int8_t c, int8_t a, int8_t b) {
  multiply(c, a, b, [](uint8_t* sum, const uint8_t* left, const uint8_t* right) {
    auto total = get<float>(sum);
    for (int i : {0, 2}) total = flushed(total + widened(left + i) * widened(right + i));
    std::memcpy(sum, &total, 4);
  });
}

// Memory that ends, up to its alignment, at a page whose touch ends the process. It holds NaNs.
void* fenced(uint64_t size, uint64_t alignment) {
  uint64_t page = getpagesize(), padded = (size + alignment - 1) / alignment * alignment;
  uint64_t inside = (padded + 16 + page - 1) / page * page, whole = inside + 16 * page;
  auto* start = static_cast<char*>(mmap(nullptr, whole, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0));
  mprotect(start, inside, PROT_READ | PROT_WRITE);
  std::memset(start, 0xff, inside);
  uint64_t mapping[] = {reinterpret_cast<uint64_t>(start), whole};
  std::memcpy(start + inside - padded - 16, mapping, 16);
  return start + inside - padded;
}

int unfence(int, int, char* memory) {
  return munmap(get<void*>(memory - 16), get<uint64_t>(memory - 8));
}

void* fenced_workspace(int, int, uint64_t size, int, int) { return fenced(size, 64); }

// The products since the last call, or else a fault's description.
const char* emulated_outcome(int64_t* count) {
  *count = products.exchange(0);
  require(!configured_threads.exchange(0), "a thread has not released its tiles");
  return fault.exchange(nullptr);
}
}
