# Loops whose width is known by construction. Each takes a number of rounds in rdi.
# None refers to an address, so they also run when copied elsewhere.

.macro kernel name
    .globl \name
    .type \name, @function
    .p2align 6
\name:
    .cfi_startproc
.endm

.macro end name
    ret
    .cfi_endproc
    .size \name, . - \name
    .globl \name\()_end
\name\()_end:
.endm

.macro again
    dec rdi
    jnz 1b
.endm

.text

kernel scalar_multiply
1:  imul rax, rax
    imul rax, rax
    again
end scalar_multiply

# With the 128-bit copies, zeroing and masking that compilers put in scalar code.
kernel scalar_float
1:  pxor xmm0, xmm0
    cvtsi2sd xmm0, rdi
    movapd xmm1, xmm0
    sqrtsd xmm1, xmm1
    andpd xmm1, xmm0
    again
end scalar_float

kernel v128_multiply
1:  pmulld xmm0, xmm0
    again
end v128_multiply

kernel v256_multiply
1:  vpmulld ymm0, ymm0, ymm0
    vpmulld ymm1, ymm1, ymm1
    again
    vzeroupper
end v256_multiply

# Every sample lands on `dec`.
kernel v256_divide
    vpcmpeqd ymm1, ymm1, ymm1
    vpsrlq ymm1, ymm1, 2
    vmovapd ymm0, ymm1
1:  vdivpd ymm0, ymm1, ymm0
    again
    vzeroupper
end v256_divide

# The time goes to `div`, and the samples land on `vpaddd`.
kernel v256_after_div
    mov rcx, -3
    mov rax, -5
    mov edx, 7
1:  div rcx
    vpaddd ymm0, ymm0, ymm0
    again
    vzeroupper
end v256_after_div

# Follows a chain of 32-bit offsets through the table at rsi.
kernel v256_cache_miss
    mov eax, [rsi + 4]
1:  vmovdqu ymm0, [rsi + rax]
    vmovd eax, xmm0
    again
    mov [rsi + 4], eax
    vzeroupper
end v256_cache_miss

kernel v512_sqrt
    vpternlogd zmm0, zmm0, zmm0, 0xff
    vpsrld zmm0, zmm0, 2
1:  vsqrtps zmm0, zmm0
    again
    vzeroupper
end v512_sqrt

# A search with two exits. On Zen 5 nearly every sample lands on `dec`, in a block of its own.
kernel v512_search
    vpxord zmm0, zmm0, zmm0
1:  vpcmpgtb k0, zmm0, zmm0
    kortestq k0, k0
    jnz 2f
    again
2:  vzeroupper
end v512_search

kernel v512_multiply
1:  vpmulld zmm0, zmm0, zmm0
    vpmulld zmm1, zmm1, zmm1
    again
    vzeroupper
end v512_multiply

# Wide code falls straight into a scalar loop that is longer than a sample's window.
kernel scalar_long_after_v256
    vpaddd ymm1, ymm1, ymm0
    vzeroupper
1:  .rept 40
    imul rax, rax
    .endr
    again
end scalar_long_after_v256

# One wide move for 10,000 scalar instructions.
kernel scalar_with_stray_v256
1:  mov ecx, 3333
2:  imul rax, rax
    dec ecx
    jnz 2b
    vmovdqa ymm1, ymm0
    vzeroupper
    again
end scalar_with_stray_v256

kernel v256_without_vzeroupper
    vpcmpeqd ymm1, ymm1, ymm1
end v256_without_vzeroupper

kernel v512_without_vzeroupper
    vpternlogd zmm1, zmm1, zmm1, 0xff
end v512_without_vzeroupper

kernel v128_legacy_add
    xorps xmm0, xmm0
1:  addps xmm0, xmm0
    again
end v128_legacy_add
