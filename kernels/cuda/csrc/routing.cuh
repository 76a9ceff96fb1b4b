// Which experts the rows have chosen.
#include "common.cuh"

struct Routing {
    View choices;
    int experts;
    int x_step;  // from one choice's input to the next
};

// The step's choices, each as row * choices.width + choice, listed expert by expert.
struct Members {
    int *choices;
    int *starts;  // for each expert, and then the end
};

DEVICE int expert_of(const Routing &routing, int row, int choice) {
    const float wanted = row_of(routing.choices, row)[choice];
    return wanted >= 0 && wanted < routing.experts ? (int)wanted : 0;
}
