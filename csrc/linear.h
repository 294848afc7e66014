// Computes x @ weight.T from packed weights. With few rows it runs at the speed of memory.
//
// A panel holds kPanel output columns, depth-major, so the kernel reads one sequential stream.
// Every output is the same chain of multiply-adds whatever the number of rows, so a token that is
// verified among draft tokens gets the same bits as it would alone.

constexpr int kPanel = 2 * kLanes;
constexpr int kTileRows = kRegisters >= 32 ? 12 : 6;
constexpr int64_t kRowsAtOnce = 144;

template <class Term>
constexpr int64_t kStepBytes = kPanel * sizeof(Term);

// Returns how many bytes to keep in flight, over all the panels that a tile reads. With few rows,
// long steps go by so fast that the processor's own prefetcher is better left to lead.
template <class Term>
constexpr int64_t prefetch_bytes(int64_t rows) {
  if (kStepBytes<Term> < 128) return kLanes == 16 ? 4096 : 2048;
  return rows <= 4 ? 1024 : 8192;
}

inline void pack(const Matrix& weight, void* packed) {
  with_terms(weight, [&]<class T, class Term>(T, Term, int64_t depth) {
#pragma omp parallel for
    for (int64_t panel = 0; panel < ceil_div(weight.rows, kPanel); ++panel) {
      Term* to = static_cast<Term*>(packed) + panel * depth * kPanel;
      for (int lane = 0; lane < kPanel; ++lane) {
        const int64_t row = panel * kPanel + lane;
        // Bfloat16 is stored in the interleaved order that load_pair undoes.
        const int place = std::is_same_v<Term, BFloat> ? lane % kLanes * 2 + lane / kLanes : lane;
        for (int64_t k = 0; k < depth; ++k)
          to[k * kPanel + place] =
              row < weight.rows ? reinterpret_cast<Term*>(row_of<T>(weight, row))[k] : Term{};
      }
    }
  });
}

template <class T, class Term>
struct Tile {
  const float* x;  // [depth / kLanes, rows, kLanes]
  const Term* panels;
  const T* bias;
  T* out;
  int64_t depth, bias_stride, out_stride, columns_left;
  int64_t prefetch, prefetch_step;  // in bytes
};

template <int kRows, int kPanels, class T, class Term>
void multiply_tile(const Tile<T, Term>& tile) {
  Floats sums[kRows][2 * kPanels] = {};
  const int64_t panel_size = tile.depth * kPanel;
  int64_t ahead = tile.prefetch;
  for (int64_t first = 0; first < tile.depth; first += kLanes) {
    const float* inputs = tile.x + first * kRows;
    const int64_t end = std::min(first + kLanes, tile.depth);
#pragma GCC unroll 2
    for (int64_t k = first; k < end; ++k, ++inputs, ahead += tile.prefetch_step)
#pragma GCC unroll 4
      for (int p = 0; p < kPanels; ++p) {
#pragma GCC unroll 2
        for (int64_t line = 0; line < kStepBytes<Term>; line += 64)
          prefetch(tile.panels + p * panel_size, ahead + line);
        Floats left, right;
        load_pair(tile.panels + p * panel_size + k * kPanel, left, right);
#pragma GCC unroll 12
        for (int r = 0; r < kRows; ++r) {
          const Floats x = splat_bits(inputs + r * kLanes);
          sums[r][2 * p] = multiply_add<Term>(left, x, sums[r][2 * p]);
          sums[r][2 * p + 1] = multiply_add<Term>(right, x, sums[r][2 * p + 1]);
        }
      }
  }
  // The sums go through memory here, so that the loop above can keep them in registers.
  float results[kRows][kPanels * kPanel];
#pragma GCC unroll 12
  for (int r = 0; r < kRows; ++r)
#pragma GCC unroll 8
    for (int v = 0; v < 2 * kPanels; ++v) store(results[r] + v * kLanes, sums[r][v]);
  const int64_t columns = std::min<int64_t>(tile.columns_left, kPanels * kPanel);
  for (int r = 0; r < kRows; ++r)
    for (int64_t c = 0; c < columns; c += kLanes) {
      Floats values = load(results[r] + c);
      if (tile.bias) values += load_some(tile.bias + r * tile.bias_stride + c, columns - c);
      store_some(tile.out + r * tile.out_stride + c, values, columns - c);
    }
}

// With few rows, several panels at once give enough independent sums to hide their latency. If
// steps are long, one panel already outruns memory, and one stream is faster than several.
// A core of a Xeon reads several streams faster than one, so AVX-512 fills its registers with sums.
template <class Term>
constexpr int panels_at_once(int64_t rows) {
  if (kStepBytes<Term> >= 128) return 1;
  if (kLanes == 16) return 4 * rows <= kTileRows ? 4 : 2 * rows <= kTileRows ? 2 : 1;
  return rows == 1 ? 4 : rows < kTileRows / 2 ? 2 : 1;
}

template <int kRows = kTileRows, class T, class Term>
void multiply(const Tile<T, Term>& tile, int64_t rows, bool several_panels) {
  if constexpr (kRows > 1)
    if (rows < kRows) return multiply<kRows - 1>(tile, rows, several_panels);
  if (several_panels) return multiply_tile<kRows, panels_at_once<Term>(kRows)>(tile);
  multiply_tile<kRows, 1>(tile);
}

// Interleaves a tile's rows a vector at a time, so that the tile reads them as one stream.
template <class T, class Term>
void interleave(const Matrix& x, int64_t first_row, int64_t rows, int64_t depth, float* to) {
  for (int64_t r = 0; r < rows; ++r) {
    const Term* from = reinterpret_cast<Term*>(row_of<T>(x, first_row + r));
    for (int64_t k = 0; k < depth; k += kLanes)
      store(to + k * rows + r * kLanes, load_some(from + k, depth - k));
  }
}

// Each thread of a team calls this, and takes its share of the panels. With a `bias_stride`, each
// row has a bias of its own.
template <class T, class Term>
void linear_rows(const Matrix& x, int64_t first_row, int64_t rows, int64_t depth,
                 const Term* packed, const T* bias, const Matrix& out, int64_t bias_stride = 0) {
  const int64_t panels = ceil_div(out.columns, kPanel), width = ceil_div(depth, kLanes) * kLanes;
  // Two half-empty tiles would both wait for their sums. So a few rows, alone or after one full
  // tile, make a thin tile that spans a group of panels. Otherwise the tiles share the rows evenly.
  const int64_t rest = rows % kTileRows;
  const int64_t group = rest && rows < 2 * kTileRows ? panels_at_once<Term>(rest) : 1;
  const int64_t wide_rows = group > 1 ? rows - rest : rows, tiles = ceil_div(wide_rows, kTileRows);
  const auto tile_start = [&](int64_t t) {
    return t < tiles ? t * wide_rows / tiles : t == tiles ? wide_rows : rows;
  };
  const int64_t step_bytes = kStepBytes<Term>, panel_bytes = depth * step_bytes;
  // Each thread has its own copy of the inputs, since another core's cache is slower to read.
  float* inputs = scratch(rows * width);
  for (int64_t t = 0; t <= tiles; ++t)
    interleave<T, Term>(x, first_row + tile_start(t), tile_start(t + 1) - tile_start(t), depth,
                        inputs + tile_start(t) * width);

  const auto run = [&](int64_t p, int64_t t, bool whole_group) {
    const Term* panel = packed + p * depth * kPanel;
    // Several tiles reread this panel from the cache while they share fetching the next.
    const int64_t ahead = tiles > 1 ? panel_bytes + t * panel_bytes / tiles
                                    : prefetch_bytes<Term>(rows) / (whole_group ? group : 1);
    const int64_t row = first_row + tile_start(t);
    const Tile<T, Term> tile{inputs + tile_start(t) * width,
                             panel,
                             bias ? bias + row * bias_stride + p * kPanel : nullptr,
                             row_of<T>(out, row) + p * kPanel,
                             depth,
                             bias_stride,
                             out.stride,
                             out.columns - p * kPanel,
                             ahead,
                             tiles > 1 ? ceil_div(step_bytes, tiles) : step_bytes};
    multiply(tile, tile_start(t + 1) - tile_start(t), whole_group);
  };
#pragma omp for schedule(guided, 2) nowait
  for (int64_t first = 0; first < panels; first += group) {
    const int64_t end = std::min(first + group, panels);
    for (int64_t p = first; p < end; ++p)
      for (int64_t t = 0; t < tiles; ++t) run(p, t, false);
    if (group == 1) continue;
    if (end - first == group)
      run(first, tiles, true);
    else
      for (int64_t p = first; p < end; ++p) run(p, tiles, false);
  }
}

inline bool worth_threads(const Matrix& x, const Matrix& out) {
  return x.rows * x.columns * out.columns > 1 << 16;
}

inline void linear(const Matrix& x, const void* packed, const void* bias, const Matrix& out) {
  with_terms(x, [&]<class T, class Term>(T, Term, int64_t depth) {
#pragma omp parallel if (worth_threads(x, out))
    for (int64_t row = 0; row < x.rows; row += kRowsAtOnce)
      linear_rows(x, row, std::min(kRowsAtOnce, x.rows - row), depth,
                  static_cast<const Term*>(packed), static_cast<const T*>(bias), out);
  });
}

// Adds the product to what `out` holds.
inline void add_linear(const Matrix& x, const void* packed, const Matrix& out) {
  with_terms(x, [&]<class T, class Term>(T, Term, int64_t depth) {
#pragma omp parallel if (worth_threads(x, out))
    for (int64_t row = 0; row < x.rows; row += kRowsAtOnce)
      linear_rows(x, row, std::min(kRowsAtOnce, x.rows - row), depth,
                  static_cast<const Term*>(packed), row_of<T>(out, 0), out, out.stride);
  });
}
