"""Stands in for the parts of the tuner that need values: its verdicts and its stopwatch.

The tuner itself runs, so each candidate of each decision is launched.
"""

from engine.kernels.tuning import call, stopwatch, sums, tuner
from tests.fake_cuda.gpu import LITTLE_WORK, on_the_device

SLOW_ORACLE = range(4, 257)  # rows. It loops over sequences and draws, and steps of other sizes have few


def stand_in(patch, gpu):
    def shortened(ours, oracle, arguments):
        if arguments[0] is not None and len(arguments[0]) in SLOW_ORACLE:
            packed = {id(each.oracles): each.ours for each in arguments if isinstance(each, call.Both)}

            def oracle(*given):
                return ours(*(packed.get(id(each), each) for each in given))

        return call.Call(ours, oracle, arguments)

    def seconds(run, device):
        """A launch has a fixed cost, and then reads with as many multiprocessors as it has programs."""
        first, most = len(gpu.events), gpu.card.multi_processor_count
        run()
        launches = on_the_device(gpu.events[first:])
        reads = sum(each.size / min(each.programs or most, most) for each in launches) / LITTLE_WORK
        nccl = sum(
            each.name == "all_reduce" for each in launches
        )  # it loses, so that the others are captured
        return (len(launches) + reads + nccl) * 5e-6

    def error(ours, expected):
        return 0.0 if (ours.shape, ours.dtype) == (expected.shape, expected.dtype) else float("inf")

    patch.setattr(tuner, "Call", shortened)
    patch.setattr(call, "worst_error", error)
    patch.setattr(sums, "worst_error", error)
    patch.setattr(stopwatch, "seconds", seconds)
