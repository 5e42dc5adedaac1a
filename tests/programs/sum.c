// A loop that compilers vectorise. With -DCHECKED it has a wide version that is chosen by hand,
// and with -DCLONED one that an IFUNC chooses.
#include <stdio.h>

static float numbers[1024];

#ifdef CLONED
__attribute__((target_clones("default", "avx2", "avx512f")))
#endif
__attribute__((noinline)) void scale(float *values, int count, float factor) {
    for (int i = 0; i < count; i++) values[i] = values[i] * factor + 1;
}

#ifdef CHECKED
__attribute__((noinline, target("avx2,fma"))) static void fast(float *values, int count, float factor) {
    for (int i = 0; i < count; i++) values[i] = values[i] * factor + 1;
}
#define scale (__builtin_cpu_supports("fma") ? fast : scale)
#endif

int main(int count, char **words) {
    (void)words;
    scale(numbers, 1000 + count, count);
    printf("%d\n", (int)numbers[count]);
    return 0;
}
