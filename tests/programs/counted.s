# Runs a known number of instructions, of every kind that the translator rewrites.
# The comments give instructions, reads and writes. It exits with 7 if all went as it should.
    .intel_syntax noprefix
    .text
    .globl _start
    .type _start, @function
_start:
    mov r12d, 1000                  # 1
1:  call leaf                       # 1000 times 14, 7, 4
    lea rax, [rip + drops]
    push r12
    call rax
    inc qword ptr [rip + total]
    vpaddd ymm0, ymm0, [rip + table]
    prefetcht0 [rsp]
    nop dword ptr [rax]
    dec r12d
    jnz 1b

    mov qword ptr [rsp - 8], 7      # 5, 0, 1: the red zone and the flags outlive any block
    stc
    lea rax, [rip + 2f]
    jmp rax
2:  mov ecx, 10
3:  loop 3b                         # 10
    jrcxz 4f                        # 1
    ud2
4:  jnc fail                        # 2, 1, 0
    mov ebx, [rsp - 8]

    lea rdi, [rip + table]          # 3, 0, 1
    mov ecx, 32
    rep stosb

    mov eax, 13                     # 10, 0, 2: a handler for SIGSEGV
    mov edi, 11
    lea rsi, [rip + action]
    lea rdx, [rip + handler]
    mov [rsi], rdx
    lea rdx, [rip + restorer]
    mov [rsi + 16], rdx
    xor edx, edx
    mov r10d, 8
    syscall
    xor eax, eax                    # 1; the next faults, and does not count
faults:
    mov eax, [rax]
    inc ebx                         # the handler skips this too
resumes:
    cmp qword ptr [rip + total], 2000   # 5, 1, 0
    jne fail
    mov edi, ebx
    mov eax, 60
    syscall
fail:
    ud2
    .size _start, . - _start

    .type leaf, @function
leaf:
    ret
    .size leaf, . - leaf
drops:
    inc qword ptr [rip + total]
    jmp 1f
1:  ret 8
handler:
    lea rax, [rip + faults]         # 6, 2, 1
    cmp rax, [rdx + 168]
    jne fail
    lea rax, [rip + resumes]
    mov [rdx + 168], rax
    ret
restorer:
    mov eax, 15                     # 2
    syscall

    .data
total:  .quad 0
table:  .fill 32
action: .quad 0, 0x04000004, 0, 0
    .section .note.GNU-stack, "", @progbits
