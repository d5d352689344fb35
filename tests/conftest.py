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
    changes = manager._Run.changes

    def verified(run, entry):
        if changed := changes(run, entry):
            try:
                verifier.verify(run.graph)
            except verifier.InvalidGraphError as error:  # no Exception, or the check would leave the pass out
                pytest.fail(f"after {entry.name}: {error}")
        return changed

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(manager._Run, "changes", verified)
        yield
