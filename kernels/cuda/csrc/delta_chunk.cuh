// The delta rule for many rows at once. A step's rows are cut into tiles of 16, and those into chunks,
// which end with a segment and after each row that names a block for the state.
//
// With S the state before a chunk, and d(j, i) the share that is kept from after row j until after row i:
//   u[i] = beta[i] (v[i] - d(start, i) S'k[i] - sum over j < i of d(j, i) (k[i] . k[j]) u[j])
//   out[i] = d(start, i) S'q[i] + sum over j <= i of d(j, i) (q[i] . k[j]) u[j]
//   S = d(start, last) S + sum over j of d(j, last) k[j] u[j]'
#include "delta.cuh"

constexpr int TILE = 16;
constexpr int PADDED_KEY = QUADS * TEAM * 4;

// All of that which does not depend on S or v, for one tile of one head. The matrices are tf32.
struct alignas(16) Tile {
    float keys[TILE][PADDED_KEY + 8], queries[TILE][PADDED_KEY + 8];  // the 8 spread rows over the banks
    float solution[TILE][TILE];                                       // u = solution (v - d S'k)
    float attention[TILE][TILE];                                      // out = d S'q + attention u
    float from_start[TILE], to_last[TILE];
    int last[TILE], block[TILE];
};
static_assert(sizeof(Tile) == TILE_BYTES, "tiling.py has another size");

constexpr int TILE_PIECES = sizeof(Tile) / sizeof(uint4);

DEVICE uint4 *pieces_of(uint4 *tiles, long long tile, int head) { return tiles + (tile * gridDim.y + head) * TILE_PIECES; }
