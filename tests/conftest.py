from unittest import mock

import pytest

from onnxloop.graph import verifier
from onnxloop.kernels.trace import Trace
from onnxloop.kernels.verifier import InvalidProgramError, verify
from onnxloop.passes import manager


@pytest.fixture(autouse=True, scope="session")
def kernel_ir_is_verified_after_every_step():
    record = Trace.record

    def verifying(trace, step, program):
        try:
            verify(program)
        except InvalidProgramError as error:
            raise InvalidProgramError(f"after {trace.prefix}{step}: {error}") from None
        return record(trace, step, program)

    with mock.patch.object(Trace, "record", verifying):
        yield


@pytest.fixture(autouse=True, scope="session")
def verified_passes():
    """Every pass that changes a graph in this process is followed by the verifier."""
    start, changes = manager._Run.__init__, manager._Run.changes

    def fault_in(graph):
        try:
            return verifier.verify(graph)
        except verifier.InvalidGraphError as error:
            return error

    def started(run, *args):
        start(run, *args)
        run.came_damaged = not run.graph.parent and fault_in(run.graph)  # some tests damage the model on purpose

    def verified(run, entry):
        changed = changes(run, entry)
        if changed and not run.came_damaged and (fault := fault_in(run.graph)):
            pytest.fail(f"after {entry.name}: {fault}")  # no Exception, or the check would leave the pass out
        return changed

    with mock.patch.multiple(manager._Run, __init__=started, changes=verified):
        yield
