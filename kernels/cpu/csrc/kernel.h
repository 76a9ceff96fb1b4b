// What a kernel is, and the types that kernels share with Python (see abi.py).
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

enum { PAGE_TOKENS = 32, MAX_HEAD_SIZE = 512 };

// How numbers are stored. BF16_DOT is BF16 multiplied in 16 bits, with activations rounded to match.
// I16 is signed words, with a scale for each column of weights and each row of activations (see words.h).
// Q8 and Q4 are unsigned codes in blocks, each with a scale and a zero (see blocks.py).
// Q8_SHORT, Q4_SHORT and Q4_SPREAD are the forms of those that AVX2 multiplies fastest (see short_tile.h).
// Q8_AMX and Q4_AMX are rotated, and have a scale for each column (see amx.h).
typedef enum { F32, F16, BF16, BF16_DOT, I16, Q8, Q4, Q8_SHORT, Q4_SHORT, Q8_AMX, Q4_AMX, Q4_SPREAD } number_format;
enum { BLOCK = 32 };

static inline int is_quantized(number_format format) { return format >= Q8; }
static inline bool multiplies_pairs(number_format format) { return format == BF16_DOT || format == I16; }
#if defined(GR_AVX2)
static inline bool sums_in_shorts(number_format format) { return format >= Q8_SHORT; }
#else
#define sums_in_shorts(format) false  // so that nothing calls what this build lacks, even unoptimised
#endif
static inline int format_bytes(number_format format) { return format == F32 ? 4 : 2; }

typedef struct {
    int first, end;
} span;

// Part `number` of `count` things, cut into `parts` that are as even as can be.
static inline span share(int count, int parts, int number) { return (span){count * number / parts, count * (number + 1) / parts}; }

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
    int32_t size, centered, only_weighs;
} row_norm;

// One row of integers for each lane, or for each wanted row.
typedef struct {
    int32_t *data;
    int64_t width;
} int_table;

static inline int32_t *line_of(int_table table, int line) { return table.data + line * table.width; }

// The records of a step, as step.py fills them.
enum { FED_BACK = -1, NO_BLOCK = -1, NO_TOKEN = -1 };

typedef struct {
    int32_t position, token, segment, first_key, last_key, state;
} row_record;

typedef struct {
    int32_t first_row, count, lane, state, is_supplied, adapter;
} segment_record;

typedef struct {
    int32_t row;
    float temperature;
    uint64_t key;
    int32_t top_k;
    float top_p, min_p, repetition, presence, frequency;
    int32_t answer_start, has_bias, has_mask, rivals_from, alternatives, scored, scores_adjusted;
} want_record;

typedef struct {
    row_record row;
    segment_record segment;
    want_record want;
} record;

typedef struct {
    const char *records;
    int64_t record_bytes;
    int32_t rows, segments, threads;  // in the head, the rows are the wanted ones
    bool in_streams;                  // fetch weights far ahead, from several panels at once; only in a step of few rows
    bool is_in_head;
} step;

static inline const record *record_at(const step *step, int number) {
    return (const record *)(step->records + number * step->record_bytes);
}

static inline const row_record *row_at(const step *step, int row) { return &record_at(step, row)->row; }
static inline const want_record *want_at(const step *step, int number) { return &record_at(step, number)->want; }
static inline const segment_record *segment_at(const step *step, int number) { return &record_at(step, number)->segment; }
static inline const segment_record *segment_of(const step *step, int row) { return segment_at(step, row_at(step, row)->segment); }

// Which of all the step's rows this one is.
static inline int origin_of(const step *step, int row) { return step->is_in_head ? want_at(step, row)->row : row; }

// A kernel cuts its work into tasks that any thread may run, in any order.
typedef struct {
    int (*count_tasks)(const void *args, const step *step);
    void (*run_task)(const void *args, const step *step, int task);
} kernel;

typedef struct {
    const kernel *kernel;
    const void *args;
    int32_t is_in_head;
} instruction;
