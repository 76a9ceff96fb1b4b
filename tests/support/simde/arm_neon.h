// Stands in for the compiler's header, so that the NEON kernels build and run on any processor.
#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/arm/neon/cvt.h>
#include <simde/arm/neon/dot.h>
#include <simde/arm/neon/fma.h>
#include <simde/arm/neon/get_low.h>
#include <simde/arm/neon/maxv.h>
#include <simde/arm/neon/mull.h>
#include <simde/arm/neon/mull_high.h>
#include <simde/arm/neon/padd.h>
#include <simde/arm/neon/paddl.h>
#include <simde/arm/neon/reinterpret.h>
