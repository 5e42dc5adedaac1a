// Ways to choose the wide kernel, and ways to only seem to. -DCASE=N picks one. The kernel is in sum.c.
#include <cpuid.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

void scale(float *values, int count, float factor);

#ifndef CASE
#define CASE 1
#endif
#define HAS(feature) __builtin_cpu_supports(feature)
#define APART __attribute__((noinline, unused)) static

static float numbers[1024];

struct settings {
    int count, level;
};

APART void plain(int count) {
    for (int i = 0; i < count; i++) numbers[i] += 1;
}

APART int has_avx2(void) {
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & bit_AVX2);
}

APART void run_if(int is_wide, int count) {
    if (is_wide) scale(numbers, count, 2);
    plain(count);
}

APART void detect(struct settings *settings) { settings->level = has_avx2(); }

APART void run_with(const struct settings *settings) {
    if (settings->level) scale(numbers, settings->count, 2);
    plain(settings->count);
}

APART void run_often(int count) {
    for (int i = 0; i < count; i++) scale(numbers, count, i * 0.5f);
}

APART void refuse(int is_fatal) {
    puts("too old");
    if (is_fatal) exit(0);
}

APART void run_either(const struct settings *settings) {
    settings->level ? scale(numbers, settings->count, 2) : plain(settings->count);
    puts("done");
}

int main(int count, char **words) {
    struct settings settings = {count + 100, 0};
    switch (CASE) {
    // These run on any CPU.
    case 1:
        if (HAS("avx2")) settings.level = 2, puts("wide");
        for (int i = 0; i < count; i++) puts(words[i]);
        if (settings.level == 2) scale(numbers, count, 2);
        break;
    case 2:
        run_if(has_avx2(), count);
        break;
    case 3:
        detect(&settings);
        run_with(&settings);
        break;
    case 4:
        if (!HAS("avx2")) plain(count), exit(0);
        scale(numbers, count, 2);
        break;
    case 5:
        for (int i = 0; i < count; i++) HAS("avx2") ? scale(numbers, count, 2) : plain(count);
        break;
    // Every run reaches the kernel.
    case 6:
        if (HAS("sse4.2")) puts("sse4.2");
        scale(numbers, count, 2);
        break;
    case 7:
        for (int i = 0; i < count; i++) numbers[i] = atoi(words[i]) * 0.5f;
        scale(numbers, count, 2);
        printf("%d\n", has_avx2());
        break;
    // Only conditions that have nothing to do with the CPU are in the way.
    case 8:
        if (HAS("sse4.2")) puts("sse4.2");
        if (count > 5) return 1;
        scale(numbers, count, 2);
        break;
    case 9:
        if (count < 5) run_often(count);
        printf("%d\n", has_avx2());
        break;
    // These run on any CPU, but only what a callee does with the answer shows it.
    case 10:
        if (!HAS("avx2")) refuse(count);
        scale(numbers, count, 2);
        break;
    case 11:
        if (!HAS("avx2")) execlp("true", "true", NULL);
        scale(numbers, count, 2);
        break;
    case 12:
        settings.level = HAS("avx2");
        run_either(&settings);
        break;
    }
    return numbers[count] < 0;
}
