// Experts, as three kernels. The first sorts the step's choices by expert, the second lays their
// rows out as tiles, and the third multiplies. So a chosen expert is read once, and no other at all.
#include "amx.h"
#include "linear.h"
#include "vector_math.h"

enum { TASKS_PER_THREAD = 4 };

// Up to TILE_ROWS choices of one expert. Choice c is number c % chosen of row c / chosen.
typedef struct {
    int32_t expert, count, choices[TILE_ROWS];
} group;

typedef struct {
    int32_t groups, used_experts;
} tally;

typedef struct {
    rows_view x, choices, out;
    const char *panels;
    int64_t expert_bytes;
    char *staged;  // a tile for each group
    tally *tally;
    group *groups;         // in order of expert
    int32_t *first_group;  // of each used expert, and one past the last
    int32_t *cursors;      // for each expert: first its count, then the group that is being filled
    int32_t experts, depth, format, gated, activation;
    const float *bias;         // each expert's, as in Linear; may be null
    float alpha, beta, limit;  // of plan.Swiglu, if the limit is not 0
} experts_args;

static int width_of(const experts_args *op) { return op->out.width / op->choices.width; }
static int panel_outputs(const experts_args *op) { return op->gated ? PANEL / 2 : PANEL; }
static int panel_count(const experts_args *op) { return ceil_div(width_of(op), panel_outputs(op)); }

static char *staged_group(const experts_args *op, int group) {
    if (runs_on_amx(op->format)) return op->staged + group * TILE_ROWS * amx_row_bytes(op->format, op->depth);
    return op->staged + group * staged_tile_bytes(op->format, op->depth);
}

static void stage_choice(const experts_args *op, const float *x, int group, int row) {
    char *staged = staged_group(op, group);
    if (runs_on_amx(op->format))
        amx_stage(op->format, x, x, op->depth, &(row_norm){0}, (amx_row *)(staged + row * amx_row_bytes(op->format, op->depth)));
    else
        stage_row(op->format, x, op->depth, &(row_norm){0}, staged, row);
}

static int expert_of(const experts_args *op, int choice) {
    const float expert = row_of(op->choices, choice / op->choices.width)[choice % op->choices.width];
    return expert >= 0 && expert < op->experts ? (int)expert : 0;
}

static int one_task(const void *args, const step *step) { return 1; }

static void sort_choices(const void *args, const step *step, int task) {
    const experts_args *op = args;
    const int choices = step->rows * op->choices.width;
    memset(op->cursors, 0, op->experts * sizeof *op->cursors);
    for (int choice = 0; choice < choices; choice++) op->cursors[expert_of(op, choice)]++;

    tally tally = {0};
    for (int expert = 0; expert < op->experts; expert++) {
        const int count = op->cursors[expert];
        if (!count) continue;
        op->cursors[expert] = op->first_group[tally.used_experts++] = tally.groups;
        for (int i = 0; i < count; i += TILE_ROWS) op->groups[tally.groups++] = (group){.expert = expert};
    }
    op->first_group[tally.used_experts] = tally.groups;
    *op->tally = tally;

    for (int choice = 0; choice < choices; choice++) {
        int32_t *cursor = &op->cursors[expert_of(op, choice)];
        group *group = &op->groups[*cursor];
        group->choices[group->count++] = choice;
        *cursor += group->count == TILE_ROWS;
    }
}

// A single row's choices are not worth sharing out.
static int count_stagers(const void *args, const step *step) {
    return min(((const experts_args *)args)->tally->groups, step->rows);
}

static void stage_groups(const void *args, const step *step, int task) {
    const experts_args *op = args;
    const int chosen = op->choices.width, stride = op->x.width == op->depth ? 0 : op->depth;
    for (int number = task; number < op->tally->groups; number += count_stagers(op, step)) {
        const group *group = &op->groups[number];
        for (int r = 0; r < group->count; r++) {
            const float *x = row_of(op->x, group->choices[r] / chosen) + group->choices[r] % chosen * stride;
            stage_choice(op, x, number, r);
        }
    }
}

INLINE vec gate_by(const experts_args *op, vec gate, vec up) {
    if (!op->limit) return activate(op->activation, gate) * up;
    gate = smaller(splat(op->limit), gate);
    up = larger(splat(-op->limit), smaller(splat(op->limit), up));
    return gate * sigmoid(op->alpha * gate) * (up + op->beta);
}

// Some products, from the expert's `column` on, with their biases.
INLINE vec biased(const experts_args *op, const float *products, int expert, int column, int count) {
    const vec y = load(products);
    return op->bias ? y + load_some(op->bias + (size_t)expert * width_of(op) * (1 + op->gated) + column, count) : y;
}

static void finish_group(const experts_args *op, const group *group, const tile *products, int panel) {
    const int chosen = op->choices.width, first = panel * panel_outputs(op);
    const int columns = min(panel_outputs(op), width_of(op) - first);
    for (int r = 0; r < group->count; r++) {
        float *out = row_of(op->out, group->choices[r] / chosen) + group->choices[r] % chosen * width_of(op) + first;
        for (int i = 0; i < columns; i += LANES) {
            const float *sums = &products->at[r][i];
            vec y = biased(op, sums, group->expert, first + i, columns - i);
            if (op->gated)
                y = gate_by(op, y, biased(op, sums + PANEL / 2, group->expert, width_of(op) + first + i, columns - i));
            else
                y = activate(op->activation, y);
            store_some(out + i, y, columns - i);
        }
    }
}

static int runs_in_expert(const experts_args *op, const step *step) {
    return min(panel_count(op), ceil_div(TASKS_PER_THREAD * step->threads, max(1, op->tally->used_experts)));
}

static int count_runs(const void *args, const step *step) {
    return ((const experts_args *)args)->tally->used_experts * runs_in_expert(args, step);
}

static void multiply_in_vectors(const experts_args *op, const step *step, const char *expert, span groups, span panels) {
    for (int panel = panels.first; panel < panels.end; panel++) {
        const char *weights = expert + panel * panel_bytes(op->format, op->depth);
        for (int number = groups.first; number < groups.end; number++) {
            tile products;
            multiply_panel(op->format, op->groups[number].count, staged_group(op, number), weights, op->depth,
                           bytes_ahead(step), &products);
            finish_group(op, &op->groups[number], &products, panel);
        }
    }
}

INLINE void multiply_on_amx(const experts_args *op, const char *expert, span groups, span panels) {
    const size_t bytes = amx_panel_bytes(op->format, op->depth);
    amx_errand errand = amx_read_ahead(op->format, expert + panels.first * bytes, expert + panels.end * bytes);
    amx_open(op->groups[groups.first].count);  // no later group is larger
    for (int panel = panels.first; panel < panels.end; panel++) {
        for (int number = groups.first; number < groups.end; number++) {
            tile products;
            amx_multiply_panel(op->format, op->groups[number].count, staged_group(op, number), expert + panel * bytes, op->depth,
                               number == groups.first ? &errand : &(amx_errand){0}, (float *)&products);
            finish_group(op, &op->groups[number], &products, panel);
        }
    }
    amx_close();
}

static void multiply_run(const void *args, const step *step, int task) {
    const experts_args *op = args;
    const int runs = runs_in_expert(op, step), run = task % runs;
    const span groups = {op->first_group[task / runs], op->first_group[task / runs + 1]};
    const span panels = share(panel_count(op), runs, run);
    const char *expert = op->panels + op->groups[groups.first].expert * op->expert_bytes;
    if (runs_on_amx(op->format))
        multiply_on_amx(op, expert, groups, panels);
    else
        multiply_in_vectors(op, step, expert, groups, panels);
}

EXPORT const kernel gr_sort_choices = {one_task, sort_choices};
EXPORT const kernel gr_stage_groups = {count_stagers, stage_groups};
EXPORT const kernel gr_experts = {count_runs, multiply_run};
