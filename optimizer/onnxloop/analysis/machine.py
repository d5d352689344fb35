"""The machines that results are tuned for. The figures are typical, not probed, so a build is the same everywhere."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Cpu:
    """One core. Work is counted in simple scalar instructions."""

    lanes: int  # of float32 in a vector register
    registers: int  # vector registers
    fma_units: int = 2
    fma_latency: int = 4  # cycles
    load_units: int = 2
    vector_load_cycles: float = 1.5  # the bandwidth of the second-level cache
    l1_bytes: int = 2**15
    l2_bytes: int = 2**20
    fork_join_work: int = 400_000  # less than this is done before other threads have woken


AVX512 = Cpu(lanes=16, registers=32)
AVX2 = Cpu(lanes=8, registers=16)
NEON = Cpu(lanes=4, registers=32)
ANY_CPU = AVX512  # for decisions that all instruction sets share
