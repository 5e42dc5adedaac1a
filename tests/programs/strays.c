// Runs one stray instruction in each kind of place. Built with -DPLUGIN it is the library that it opens.
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define STRAY(name) __attribute__((noipa)) void name(void) { __asm__ volatile("vpsadbw %ymm1, %ymm1, %ymm1; vzeroupper"); }

#ifdef PLUGIN
__attribute__((constructor)) STRAY(in_plugin)
STRAY(later_in_plugin)
#else
__attribute__((constructor)) STRAY(in_constructor)
STRAY(in_thread)
STRAY(in_child)
STRAY(never)
STRAY(if_avx2)

__attribute__((noipa)) void leaks(void) { __asm__ volatile("vpaddd %ymm1, %ymm1, %ymm1"); }

__attribute__((noipa)) void suffers(void) { __asm__ volatile("addps %xmm2, %xmm2"); }

static void *start(void *unused) { return in_thread(), unused; }

int main(int count, char **words) {
    pthread_t thread;
    // With an argument it waits to be watched, and for a line between its two parts.
    if (count > 1) puts(words[1]), fflush(stdout), getchar();
    if (count > 9) never();
    pthread_create(&thread, NULL, start, NULL), pthread_join(thread, NULL);
    if (!fork()) in_child(), _exit(0);
    wait(NULL);
    void *plugin = dlopen("./plugin.so", RTLD_NOW);
    if (count > 1) getchar(), ((void (*)(void))dlsym(plugin, "later_in_plugin"))();
    char *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    ((void (*)(void))memcpy(page, "\xc5\xf5\xf6\xc9\xc5\xf8\x77\xc3", 8))();
    for (int i = 0; i < 1000; i++) {
        if (__builtin_cpu_supports("avx2")) if_avx2();
        suffers(), leaks(), suffers();
    }
    puts("done");
    return 3;
}
#endif
