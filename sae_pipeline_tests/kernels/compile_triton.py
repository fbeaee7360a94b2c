"""Builds every Triton kernel to machine code, which needs no GPU but must run outside the interpreter."""

SIGNATURES = {
    "weighted_sums": ["*i64", "*i64", "*i64", "*fp32", "*bf16", "*fp32", "i32", True, 16, 256],
    "code_gradients": ["*i64", "*i64", "*fp32", "*bf16", "*fp32", "i32", 768, 16, 256],
    "adam": ["*fp32", "*fp32", "*fp32", "*fp32", "*bf16", "i32", "*fp32", True, True, 1024],
}

if __name__ == "__main__":
    import triton
    from triton.backends.compiler import GPUTarget

    from sae_pipeline.kernels.cuda import triton_kernels

    for name, types in SIGNATURES.items():
        kernel = getattr(triton_kernels, name)
        arguments = dict(zip(kernel.arg_names, types, strict=True))
        constants = {key: value for key, value in arguments.items() if not isinstance(value, str)}
        source = triton.compiler.ASTSource(kernel, arguments | dict.fromkeys(constants, "constexpr"), constants)
        for chip in (80, 90):
            if triton.compile(source, target=GPUTarget("cuda", chip, 32)).asm["cubin"]:
                print(f"{name}:sm_{chip}")
