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
    l3_bytes: int = 2**24  # what one core can count on
    fork_join_work: int = 400_000  # less than this is done before other threads have woken


AVX512 = Cpu(lanes=16, registers=32)
AVX2 = Cpu(lanes=8, registers=16)
NEON = Cpu(lanes=4, registers=32)
ANY_CPU = AVX512  # for decisions that all instruction sets share


@dataclass(frozen=True)
class Runtime:
    """What ONNX Runtime spends on a CPU besides arithmetic."""

    operator_elements: int = 4096  # arithmetic that takes as long as starting an operator
    small_elements: int = 512  # an operator on so few costs little more than its start
    small_matrix_elements: int = 256  # a product with fewer costs no more than an addition
    branch_operators: int = 8  # an If costs as much as this many small operators
    step_operators: int = 32  # next to so many, what a loop adds to a step is noise


RUNTIME = Runtime()


@dataclass(frozen=True)
class Gpu:
    """Tuned on an H100, within what every supported card has. Work is counted in simple scalar instructions."""

    warp: int = 32  # threads
    vector_bytes: int = 16  # of the widest load
    fma_latency: int = 4  # cycles
    loads_in_flight: int = 16  # that one thread gains from

    block_registers: int = 2**16
    thread_registers: int = 255
    reserved_registers: int = 48  # of those, for addresses and intermediate results
    weight_registers: int = 144  # for the weights of products
    bias_registers: int = 24  # for single weights
    state_registers: int = 64  # for the state of a loop that one thread runs
    prefetch_registers: int = 72  # for each of two chunks of its inputs

    shared_bytes: int = 40 * 1024  # of a block, without asking the card
    shared_state_elements: int = 8192  # of the state of a loop that one block runs
    shared_staging_elements: int = 4096  # of its inputs

    group_blocks: int = 32  # that can wait for each other
    grid_blocks: int = 1024  # more would only wait for a multiprocessor
    saturating_blocks: int = 64  # so many keep the card busy
    saturating_threads: int = 8192

    shuffle_work: int = 16  # what a thread does in the time of combining a reduction
    thread_step_work: int = 1500  # from here on, a step is faster on a block, despite its barriers
    all_gather_work: int = 100_000  # what a block does in the time of an all-gather
    block_step_work: int = 40_000  # from here on, a reduction is faster on a group of blocks
    block_weight_bytes: int = 2**15  # and so is a product with this much of weights

    def spare_registers(self, threads: int) -> int:
        """Of each thread in a block of that size."""
        return min(self.block_registers // threads, self.thread_registers) - self.reserved_registers


GPU = Gpu()
