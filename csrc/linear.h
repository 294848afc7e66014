// x @ weight.T from packed weights, at the speed of memory for few rows.
//
// A panel holds kPanel output columns, depth-major, so the kernel reads one sequential stream.
// Every output is the same chain of multiply-adds whatever the number of rows: a token verified
// among drafts gets the bits that it would get alone.

constexpr int kPanel = 2 * kLanes;
constexpr int kTileRows = kRegisters >= 32 ? 12 : 6;
constexpr int64_t kRowsAtOnce = 192;
constexpr int64_t kPrefetchBytes = 2048;  // in flight, over all the panels that a tile reads

inline void pack(const Matrix& weight, void* packed) {
  with_type(weight.dtype, [&]<class T>(T) {
#pragma omp parallel for
    for (int64_t panel = 0; panel < ceil_div(weight.rows, kPanel); ++panel) {
      T* to = static_cast<T*>(packed) + panel * weight.columns * kPanel;
      for (int lane = 0; lane < kPanel; ++lane) {
        const int64_t row = panel * kPanel + lane;
        // The order that load_pair undoes.
        const int place = std::is_same_v<T, BFloat> ? lane % kLanes * 2 + lane / kLanes : lane;
        for (int64_t k = 0; k < weight.columns; ++k)
          to[k * kPanel + place] = row < weight.rows ? row_of<T>(weight, row)[k] : T{};
      }
    }
  });
}

template <class T>
struct Tile {
  const float* x;  // [depth, rows]
  const T* panels;
  const T* bias;
  T* out;
  int64_t depth, out_stride, columns_left;
  uintptr_t prefetch, prefetch_step;
};

template <class T, int kRows, int kPanels>
void multiply_tile(const Tile<T>& tile) {
  Floats sums[kRows][2 * kPanels] = {};
  const int64_t panel_size = tile.depth * kPanel;
  uintptr_t ahead = tile.prefetch;
#pragma GCC unroll 2
  for (int64_t k = 0; k < tile.depth; ++k, ahead += tile.prefetch_step) {
#pragma GCC unroll 4
    for (int p = 0; p < kPanels; ++p) {
      __builtin_prefetch(reinterpret_cast<void*>(ahead + p * panel_size * sizeof(T)), 0, 2);
      Floats left, right;
      load_pair(tile.panels + p * panel_size + k * kPanel, left, right);
#pragma GCC unroll 12
      for (int r = 0; r < kRows; ++r) {
        const Floats x = splat(tile.x[k * kRows + r]);
        sums[r][2 * p] += x * left;
        sums[r][2 * p + 1] += x * right;
      }
    }
  }
  // Through memory, so that the loop above keeps its sums in registers.
  float results[kRows][kPanels * kPanel];
#pragma GCC unroll 12
  for (int r = 0; r < kRows; ++r)
#pragma GCC unroll 8
    for (int v = 0; v < 2 * kPanels; ++v) store(results[r] + v * kLanes, sums[r][v]);
  const int64_t columns = std::min<int64_t>(tile.columns_left, kPanels * kPanel);
  for (int r = 0; r < kRows; ++r)
    for (int64_t c = 0; c < columns; c += kLanes) {
      Floats values = load(results[r] + c);
      if (tile.bias) values += load_some(tile.bias + c, columns - c);
      store_some(tile.out + r * tile.out_stride + c, values, columns - c);
    }
}

// With few rows, several panels at once give enough independent sums to hide their latency.
constexpr int panels_at_once(int64_t rows) { return rows == 1 ? 4 : rows < kTileRows / 2 ? 2 : 1; }

template <class T, int kRows = kTileRows>
void multiply(const Tile<T>& tile, int64_t rows, bool several_panels) {
  if constexpr (kRows > 1)
    if (rows < kRows) return multiply<T, kRows - 1>(tile, rows, several_panels);
  if (several_panels) return multiply_tile<T, kRows, panels_at_once(kRows)>(tile);
  multiply_tile<T, kRows, 1>(tile);
}

template <class T>
void transpose_to_floats(const Matrix& x, int64_t first_row, int64_t rows, float* to) {
  for (int64_t r = 0; r < rows; ++r)
    for (int64_t k = 0; k < x.columns; k += kLanes) {
      const int64_t count = std::min<int64_t>(kLanes, x.columns - k);
      float values[kLanes];
      store(values, load_some(row_of<T>(x, first_row + r) + k, count));
      for (int64_t i = 0; i < count; ++i) to[(k + i) * rows + r] = values[i];
    }
}

template <class T>
void linear_rows(const Matrix& x, int64_t first_row, int64_t rows, const T* packed, const T* bias,
                 const Matrix& out) {
  const int64_t depth = x.columns, panels = ceil_div(out.columns, kPanel);
  // Two half-empty tiles would both wait for their sums. So a few rows, alone or after one full
  // tile, make a thin tile that spans a group of panels. Otherwise the tiles share the rows evenly.
  const int64_t rest = rows % kTileRows;
  const int64_t group = rest && rows < 2 * kTileRows ? panels_at_once(rest) : 1;
  const int64_t wide_rows = group > 1 ? rows - rest : rows, tiles = ceil_div(wide_rows, kTileRows);
  const auto tile_start = [&](int64_t t) {
    return t < tiles ? t * wide_rows / tiles : t == tiles ? wide_rows : rows;
  };
  const int64_t step_bytes = kPanel * sizeof(T), panel_bytes = depth * step_bytes;
#pragma omp parallel if (depth * out.columns * rows > 1 << 16)
  {
    // Each thread has its own copy: fetching one from another core's cache costs more.
    thread_local std::vector<float> inputs;
    if (int64_t(inputs.size()) < rows * depth) inputs.resize(rows * depth);
    for (int64_t t = 0; t <= tiles; ++t)
      transpose_to_floats<T>(x, first_row + tile_start(t), tile_start(t + 1) - tile_start(t),
                             inputs.data() + tile_start(t) * depth);

    const auto run = [&](int64_t p, int64_t t, bool whole_group) {
      const T* panel = packed + p * depth * kPanel;
      // Several tiles reread this panel from the cache while they share fetching the next.
      const int64_t ahead = tiles > 1 ? panel_bytes + t * panel_bytes / tiles
                                      : kPrefetchBytes / (whole_group ? group : 1);
      const Tile<T> tile{inputs.data() + tile_start(t) * depth,
                         panel,
                         bias ? bias + p * kPanel : nullptr,
                         row_of<T>(out, first_row + tile_start(t)) + p * kPanel,
                         depth,
                         out.stride,
                         out.columns - p * kPanel,
                         reinterpret_cast<uintptr_t>(panel) + ahead,
                         uintptr_t(tiles > 1 ? ceil_div(step_bytes, tiles) : step_bytes)};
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
}

inline void linear(const Matrix& x, const void* packed, const void* bias, const Matrix& out) {
  with_type(x.dtype, [&]<class T>(T) {
    for (int64_t row = 0; row < x.rows; row += kRowsAtOnce)
      linear_rows(x, row, std::min(kRowsAtOnce, x.rows - row), static_cast<const T*>(packed),
                  static_cast<const T*>(bias), out);
  });
}
