// Does the things that a translator can get wrong, one for each argument, and prints what it saw.
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <errno.h>
#include <execinfo.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

extern char __executable_start[], etext[];
static volatile long seen, foreign;
static sigjmp_buf escape;

// 3 instructions a round, and 2 more.
long spin(long rounds);
__asm__(".globl spin; .type spin,@function; spin: xor %eax,%eax; 1: add %rdi,%rax; dec %rdi; jnz 1b; ret; .size spin,.-spin");

static void on(int signal, void (*handler)(int, siginfo_t *, void *), int flags) {
    sigaction(signal, &(struct sigaction){.sa_sigaction = handler, .sa_flags = SA_SIGINFO | flags}, NULL);
}

static char *address_in(void *context) { return (char *)((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP]; }

static void count(int signal, siginfo_t *info, void *context) {
    (void)signal, (void)info;
    seen++;
    foreign += address_in(context) < __executable_start || address_in(context) > etext;
}

static void leave(int signal, siginfo_t *info, void *context) {
    printf("signal %d at its own address: %d\n", signal, info->si_addr == address_in(context));
    siglongjmp(escape, 1);
}

static void every(long microseconds) {
    setitimer(ITIMER_REAL, &(struct itimerval){{0, microseconds}, {0, microseconds}}, NULL);
}

static void *work(void *rounds) { return (void *)spin((long)rounds); }

static void threads(void) {
    pthread_t all[40];
    long total = 0, one;
    for (int i = 0; i < 40; i++) pthread_create(&all[i], NULL, work, (void *)1000000);
    for (int i = 0; i < 40; i++) pthread_join(all[i], (void **)&one), total += one;
    printf("%ld\n", total);
}

static void abandon(void) {
    pthread_t thread;
    for (int i = 0; i < 4; i++) pthread_create(&thread, NULL, work, (void *)-1);
    usleep(20000);
}

static long fibonacci(long n) {
    static long (*volatile self)(long) = fibonacci;
    static volatile long calls;
    calls++;
    return n < 2 ? n : self(n - 1) + fibonacci(n - 2);
}

static void storm(void) {
    on(SIGALRM, count, 0);
    every(50);
    while (!seen) {}
    foreign = 0;
    long total = spin(50000000) + fibonacci(34), strays = foreign;
    every(0);
    printf("%ld, elsewhere %d\n", total, strays > 1);
}

static timer_t two_fast_timers(void) {
    timer_t timer;
    timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGRTMIN}, &timer);
    timer_settime(timer, 0, &(struct itimerspec){{0, 100000}, {0, 100000}}, NULL), every(70);
    return timer;
}

static int is_blocked(int signal) {
    sigset_t mask;
    sigprocmask(SIG_BLOCK, NULL, &mask);
    return sigismember(&mask, signal);
}

// It gets its work done under two fast timers and another process's signals, and sees only its own mask.
static void floods(void) {
    int blocked = 0, status;
    on(SIGALRM, count, SA_RESTART), on(SIGRTMIN, count, SA_RESTART), on(SIGUSR1, count, SA_RESTART);
    pid_t sender = fork();
    while (!sender) kill(getppid(), SIGUSR1), usleep(50);
    timer_t timer = two_fast_timers();
    for (int i = 0; i < 10; i++) {
        for (long enough = seen + 10; seen < enough;) {}
        spin(1000000);
        pid_t child = fork();
        if (!child) _exit(is_blocked(SIGALRM) || is_blocked(SIGRTMIN));
        waitpid(child, &status, 0);
        blocked += status + is_blocked(SIGALRM) + is_blocked(SIGRTMIN) + is_blocked(SIGUSR1);
    }
    // No tick of a timer that has ended is left to kill it.
    timer_delete(timer), signal(SIGRTMIN, SIG_DFL);
    kill(sender, SIGKILL), waitpid(sender, NULL, 0);
    // Its waits end under signals that it ignores, too.
    int ends[2], polls = epoll_create1(0);
    if (pipe(ends)) return;
    epoll_ctl(polls, EPOLL_CTL_ADD, ends[0], &(struct epoll_event){.events = EPOLLIN});
    signal(SIGALRM, SIG_IGN), every(10);
    if (!fork()) usleep(20000), _exit(write(ends[1], "", 1));
    printf("%d blocked, %d slept, ", blocked, usleep(5000));
    printf("%d ready, ", epoll_wait(polls, &(struct epoll_event){0}, 1, -1));
    printf("%d timed out\n", epoll_wait(epoll_create1(0), &(struct epoll_event){0}, 1, 100));
    every(0), signal(SIGALRM, SIG_DFL);
}

static void last_tick(int signal) {
    (void)signal;
    if (++seen % 30 == 0) every(0), foreign = 1;
}

static void calls_out(int signal) { seen += kill(getpid(), 0) + signal; }

// A fast timer's handler stops it, and then has no more work. Two handlers that make calls leave time to go on.
static void ticks(void) {
    for (int i = 0; i < 10; i++) {
        foreign = 0, signal(SIGALRM, last_tick), every(50);
        while (!foreign) {}
        signal(SIGALRM, SIG_DFL);
    }
    signal(SIGALRM, calls_out), signal(SIGRTMIN, calls_out);
    timer_t timer = two_fast_timers();
    for (int i = 0; i < 10; i++) spin(100000), getppid();
    timer_delete(timer), every(0);
}

static void timers(void) {
    sigset_t all, none;
    sigfillset(&all), sigprocmask(SIG_SETMASK, &all, &none);
    on(SIGRTMIN, count, 0);
    for (int i = 0; i < 16; i++) {
        timer_t timer;
        timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGRTMIN}, &timer);
        timer_settime(timer, 0, &(struct itimerspec){.it_value = {0, 1000}}, NULL);
    }
    usleep(10000), sigprocmask(SIG_SETMASK, &none, NULL);
    printf("%ld timers\n", seen);
}

static void faults(void) {
    static char spare[1 << 16];
    sigaltstack(&(stack_t){.ss_sp = spare, .ss_size = sizeof spare}, NULL);
    on(SIGSEGV, leave, SA_ONSTACK), on(SIGILL, leave, 0), on(SIGFPE, leave, 0), on(SIGTRAP, count, 0);
    if (!sigsetjmp(escape, 1)) __builtin_trap();
    if (!sigsetjmp(escape, 1)) __asm__ volatile(".byte 0x06");
    if (!sigsetjmp(escape, 1)) __asm__ volatile("xor %%ecx,%%ecx; div %%ecx" ::: "rax", "rcx", "rdx");
    if (!sigsetjmp(escape, 1)) ((void (*)(void))spare)();
    if (!sigsetjmp(escape, 1)) ((void (*)(void))seen)();
    if (!sigsetjmp(escape, 1)) __asm__ volatile("1: call 1b");
    __asm__ volatile("int3; int3");
    printf("%ld breakpoints\n", seen);
}

static void waits(void) {
    int ends[2], polls = epoll_create1(0);
    char byte;
    if (pipe(ends)) return;
    on(SIGALRM, count, 0);
    every(20000);
    printf("interrupted: %d\n", read(ends[0], &byte, 1) < 0 && errno == EINTR);
    on(SIGALRM, count, SA_RESTART);
    fflush(stdout);
    if (!fork()) usleep(100000), exit(write(ends[1], "", 1));
    printf("restarted: %zd\n", read(ends[0], &byte, 1));
    every(0);
    if (!fork()) usleep(20000), _exit(0);
    printf("not woken by a child: %d\n", epoll_wait(polls, &(struct epoll_event){0}, 1, 200));
}

// A child reads slowly, and sends a signal that is ignored before each read. It leaves in the middle of the last write.
static void writes(void) {
    static char sent[3 << 20], got[1 << 16];
    int ends[2], status;
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends)) return;
    signal(SIGPIPE, SIG_IGN);
    for (size_t i = 0; i < sizeof sent; i++) sent[i] = i % 251;
    if (!fork()) {
        size_t done = 0, wrong = 0;
        while (kill(getppid(), SIGWINCH), usleep(500), done <= 3 * sizeof sent)
            for (ssize_t i = 0, more = read(ends[1], got, sizeof got); i < more; i++) wrong += got[i] != sent[done++ % sizeof sent];
        _exit(wrong > 0);
    }
    close(ends[1]);
    struct iovec parts[] = {{sent, 1 << 20}, {sent, 0}, {sent + (1 << 20), 2 << 20}};
    printf("%zd ", write(ends[0], sent, sizeof sent));
    printf("%zd ", writev(ends[0], parts, 3));
    printf("%zd ", sendmsg(ends[0], &(struct msghdr){.msg_iov = parts, .msg_iovlen = 3}, 0));
    printf("%d ", write(ends[0], sent, sizeof sent) < (ssize_t)sizeof sent);
    if (pipe(ends)) return;
    if (!fork()) usleep(20000), _exit(0);
    close(ends[0]);
    printf("%zd ", write(ends[1], sent, sizeof sent));
    wait(&status);
    printf("%d\n", status);
}

// Waits time out, however many ignored signals come.
static void timeouts(void) {
    int polls = epoll_create1(0);
    pid_t child = fork();
    while (!child) kill(getppid(), SIGWINCH), usleep(2000);
    for (int i = 0; i < 5; i++) printf("%d ", epoll_wait(polls, &(struct epoll_event){0}, 1, 30));
    printf("%d\n", sigtimedwait(&(sigset_t){0}, NULL, &(struct timespec){0, 30000000}));
    kill(child, SIGKILL), waitpid(child, NULL, 0);
}

static void family(void) {
    int status;
    pid_t child = fork();
    if (!child) raise(SIGSTOP), _exit(spin(1000) % 100 + 3);
    waitpid(child, &status, WUNTRACED);
    printf("stopped: %d\n", WIFSTOPPED(status));
    kill(child, SIGCONT), waitpid(child, &status, 0);
    printf("%d, %d\n", WEXITSTATUS(status), WEXITSTATUS(system("exit 5")));
    if (!vfork()) _exit(0);
    printf("first descriptor %d\n", dup(0));
}

static void *replace(void *unused) { return execlp("echo", "echo", "replaced", NULL), unused; }

static void exec(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, replace, NULL);
    spin(-1);
}

static void generated(void) {
    // mov byte [rip+1], dil; mov eax, 0; ret: it writes its own next instruction.
    const char patches[] = "\x40\x88\x3d\1\0\0\0\xb8\0\0\0\0\xc3", plain[] = "\xb8\0\0\0\0\xc3";
    int file = memfd_create("jit", 0), all = PROT_READ | PROT_WRITE | PROT_EXEC, total = 0;
    if (ftruncate(file, 4096)) return;
    char *open = mmap(NULL, 4096, all, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), *flips = mmap(NULL, 4096, 0, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char *written = mmap(NULL, 4096, PROT_WRITE, MAP_SHARED, file, 0), *run = mmap(NULL, 4096, PROT_READ | PROT_EXEC, MAP_SHARED, file, 0);
    memcpy(open, patches, sizeof patches), memcpy(written, plain, sizeof plain);
    for (int i = 1; i < 50; i++) {
        mprotect(flips, 4096, PROT_WRITE), memcpy(flips, plain, sizeof plain);
        written[1] = flips[1] = i;
        mprotect(flips, 4096, PROT_READ | PROT_EXEC);
        total += ((int (*)(int))open)(i) + ((int (*)(void))flips)() * 3 + ((int (*)(void))run)() * 5;
    }
    printf("%d\n", total);
}

static void stack(void) {
    void *frames[32];
    printf("%d frames, the first here: %d\n", backtrace(frames, 32), (char *)__builtin_return_address(0) < etext);
}

static void segment(void) {
    static long value = 42, found;
    syscall(SYS_arch_prctl, ARCH_SET_GS, &value);
    __asm__ volatile("mov %%gs:0, %0" : "=r"(found));
    printf("%ld\n", found);
}

// It resumes a context as .NET does, with the carry flag set in it.
static void resumes(void) {
    long carried = 0;
    for (int i = 0; i < 5; i++)
        __asm__ volatile("lea -128(%%rsp), %%rsp; mov %%rsp, %%rdx; mov %%ss, %%eax; push %%rax; push %%rdx; stc; pushf; clc;"
                         "mov %%cs, %%eax; push %%rax; lea 1f(%%rip), %%rax; push %%rax; iretq; ud2;"
                         "1: adc $0, %0; lea 128(%%rsp), %%rsp" : "+b"(carried) :: "rax", "rdx", "memory");
    printf("%ld\n", carried);
}

static void crash(void) { spin(1000), *(volatile long *)seen = 0; }

int main(int total, char **words) {
#define CASE(name) if (total > 1 && !strcmp(words[1], #name)) name();
    CASE(threads) CASE(abandon) CASE(storm) CASE(floods) CASE(ticks) CASE(resumes) CASE(faults) CASE(waits) CASE(family)
    CASE(exec) CASE(generated) CASE(stack) CASE(segment) CASE(crash) CASE(timers) CASE(writes) CASE(timeouts)
    if (total > 2) pause();
    return 3;
}
