// Switches between stacks. The tests do this very often, so it makes no system call.

#include <cstdlib>

#ifndef __x86_64__
#include <setjmp.h>
#include <ucontext.h>
#endif

namespace shim {

constexpr unsigned STACK_BYTES = 64 << 10;

#ifdef __x86_64__

struct Context {
    void *stack, *frame, *code;
};

static void begin_context(Context &context, void (*entry)()) {
    // A function expects the alignment that a call's return address leaves.
    context = {(char *)malloc(STACK_BYTES) + STACK_BYTES - sizeof(void *), nullptr, (void *)entry};
}

// This is an inlined jump. With `longjmp`, the CPU would mispredict every return that follows.
static inline __attribute__((always_inline)) void switch_context(Context *from, Context *to) {
    asm volatile("lea 1f(%%rip), %%rax\n"
                 "mov %%rsp, 0(%0)\n"
                 "mov %%rbp, 8(%0)\n"
                 "mov %%rax, 16(%0)\n"
                 "mov 0(%1), %%rsp\n"
                 "mov 8(%1), %%rbp\n"
                 "jmp *16(%1)\n"
                 "1:"
                 : "+D"(from), "+S"(to)
                 :
                 : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0", "xmm1", "xmm2", "xmm3",
                   "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15", "cc", "memory");
    // Across functions, the compiler assumes that assembly changes no static variable. It can't assume that of a call.
    static void (*volatile never_set)();
    if (void (*unknown)() = never_set) unknown();
}

#else

struct Context {
    ucontext_t start;
    jmp_buf place;
    bool has_run;
};

static void begin_context(Context &context, void (*entry)()) {
    getcontext(&context.start);
    context.start.uc_stack.ss_sp = malloc(STACK_BYTES), context.start.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context.start, entry, 0);
}

static __attribute__((noinline)) void switch_context(Context *from, Context *to) {
    from->has_run = true;
    if (_setjmp(from->place)) return;
    if (to->has_run) _longjmp(to->place, 1);
    setcontext(&to->start);
}

#endif

}  // namespace shim
