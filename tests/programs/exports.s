# A library for scan, with tables among its code.
    .intel_syntax noprefix
    .text
    .macro export name
    .globl \name
    .type \name, @function
\name:
    .endm

export hints
    endbr64
    tzcnt eax, edi
    lea rdx, [rip + table]
    ret
table:
    vfmaddsd xmm0, xmm1, xmm2, xmm3
    .fill 60, 1, 0x06

export after_junk_avx512
    vaddps zmm1, zmm1, zmm1
    vzeroupper
    ret

export leaks_avx2
    vpaddd ymm1, ymm2, [rdi]
    vmovdqu [rdi], ymm1
    ret

    .ifdef COUNTS
export counts
    lzcnt eax, edi
    ret
    .endif
    .section .note.GNU-stack, "", @progbits
