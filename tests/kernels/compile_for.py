"""Compiles the Triton kernels for a GPU that need not be here, and prints the shared memory that each one needs.

python -m tests.kernels.compile_for ARCHITECTURE SHARED_BYTES MULTIPROCESSORS
"""

import json
import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from kgdist.kernels import gru_triton, logits_triton, loss_triton
from kgdist.kernels.logits import BLOCK
from kgdist.kernels.tiling import DoesNotFit, choose_tiling, padded_width

TYPES = dict.fromkeys(("bias", "state", "d_state", "log_probs", "maxima", "normalisers"), "*fp32")
TYPES |= dict.fromkeys(("sequences", "first", "last", "size"), "i32")
TYPES |= {
    "starts": "*i64",
    "targets": "*i64",
    "lengths": "*i32",
    "counters": "*i32",
    "kinds": "*i16",
    "allowed": "*i16",
}


def shared_memory(kernel, architecture, half, warps, **constants):
    signature = {name: "constexpr" if name in constants else TYPES.get(name, f"*{half}") for name in kernel.arg_names}
    aligned = {(n,): [["tt.divisibility", 16]] for n, kind in enumerate(signature.values()) if kind[0] == "*"}
    source, target = ASTSource(kernel, signature, constants, aligned), GPUTarget("cuda", architecture, 32)
    return triton.compile(source, target, {"num_warps": warps, "num_stages": 1}).metadata.shared


def main(architecture, shared_bytes, processors):
    needs = {
        "loss": shared_memory(
            loss_triton._log_prob_and_gradient, architecture, "bf16", loss_triton.WARPS, TILE=loss_triton.TILE
        ),
        "search": shared_memory(
            logits_triton._summarise,
            architecture,
            "fp16",
            logits_triton.WARPS,
            BLOCK=BLOCK,
            BLOCKS=logits_triton.BLOCKS,
        ),
    }
    for width, half in ((160, "fp16"), (512, "bf16"), (1024, "bf16")):
        try:
            tiling = choose_tiling(width, shared_bytes, processors)
        except DoesNotFit:
            continue
        sizes = {"H": width, "K": padded_width(width), "ROWS": tiling.rows, "UNITS": tiling.units, "SHARED": True}
        kernels = gru_triton._forward, gru_triton._backward
        needs[f"gru {width}"] = max(shared_memory(one, architecture, half, tiling.warps, **sizes) for one in kernels)
    print(json.dumps(needs))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
