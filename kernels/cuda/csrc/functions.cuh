// The elementwise functions, for Map and for whatever ends in an activation.
#include "common.cuh"

// plan.MAP_ARITY's order
enum Function { COPY, SIGMOID, SILU, ADD, SUB, MUL, DIV, EQUAL, WHERE, GELU, GELU_TANH, TANH, SOFTPLUS, MAX, MIN, COS, SIN, FLOOR, LOG, CLIP, FUNCTIONS };

DEVICE float sigmoid(float x) { return 1 / (1 + expf(-x)); }
DEVICE float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

// Unlike fmaxf and fminf, these pass NaN on.
DEVICE float at_least(float x, float bound) { return x > bound || x != x ? x : bound; }
DEVICE float at_most(float x, float bound) { return x < bound || x != x ? x : bound; }

// From -1 to 1. Rotary angles reach millions of radians, for which cosf would go through local memory.
DEVICE float half_turns(float angle) {
    const double turns = angle * 0.15915494309189535;
    return 2 * (turns - rint(turns));
}

DEVICE float activate(int function, float x) {
    switch (function) {
    case SILU: return x * sigmoid(x);
    case GELU: return 0.5f * x * (1 + erff(0.7071067811865476f * x));
    case GELU_TANH: return x * sigmoid(1.5957691216057308f * (x + 0.044715f * x * x * x));  // (1 + tanh y) / 2 = sigmoid 2y
    case TANH: return tanhf(x);
    default: return x;
    }
}

DEVICE float apply(int function, float a, float b, float c) {
    switch (function) {
    case SIGMOID: return sigmoid(a);
    case SOFTPLUS: return softplus(a);
    case MAX: return at_least(a, b);
    case MIN: return at_most(a, b);
    case CLIP: return at_most(at_least(a, b), c);
    case COS: return cospif(half_turns(a));
    case SIN: return sinpif(half_turns(a));
    case FLOOR: return floorf(a);
    case LOG: return logf(a);
    case ADD: return a + b;
    case SUB: return a - b;
    case MUL: return a * b;
    case DIV: return a / b;
    case EQUAL: return a == b;
    case WHERE: return a != 0 ? b : c;
    default: return activate(function, a);
    }
}
