from unittest import mock

import pytest

from onnxloop.kernels.trace import Trace
from onnxloop.kernels.verifier import InvalidProgramError, verify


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
