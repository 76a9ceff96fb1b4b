// What a kernel is, and the types that kernels share with Python (see abi.py).
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

enum { PAGE_TOKENS = 32, MAX_HEAD_SIZE = 512 };

// How numbers are stored. BF16_DOT is BF16 multiplied in 16 bits, with activations rounded to match.
// Q8 and Q4 are unsigned codes in blocks, each with a scale and a zero (see blocks.py).
typedef enum { F32, F16, BF16, BF16_DOT, Q8, Q4 } number_format;
enum { BLOCK = 32 };

static inline int is_quantized(number_format format) { return format >= Q8; }
static inline int format_bytes(number_format format) { return format == F32 ? 4 : 2; }

typedef struct {
    float *data;
    int64_t stride;  // in floats; 0 gives every row the same numbers
    int32_t width;
} rows_view;

static inline float *row_of(rows_view view, int row) { return view.data + row * view.stride; }

typedef struct {
    const float *weight;  // null: no normalisation
    const float *bias;    // may be null
    float epsilon;
    int32_t size, centered;
} row_norm;

// The start of a row's record (see executor.py).
typedef struct {
    int32_t position, owner;
    uint64_t key;
    float temperature;
    int32_t slot, pages[];
} record;

typedef struct {
    const char *records;
    int64_t record_bytes;
    int32_t rows, threads;
    bool in_streams;  // fetch weights far ahead, from several panels at once; only if the rows fit one tile
} step;

static inline const record *record_of(const step *step, int row) {
    return (const record *)(step->records + row * step->record_bytes);
}

// A kernel cuts its work into tasks that any thread may run, in any order.
typedef struct {
    int (*count_tasks)(const void *args, const step *step);
    void (*run_task)(const void *args, const step *step, int task);
} kernel;

typedef struct {
    const kernel *kernel;
    const void *args;
} instruction;
