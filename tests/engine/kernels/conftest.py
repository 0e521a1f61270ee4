import pytest

from tests.engine.kernels.subjects import CPU_CASES, INTERPRETED_16, INTERPRETED_32, NATIVE, Subject, case_id


@pytest.fixture(params=[*NATIVE, INTERPRETED_32, INTERPRETED_16], ids=case_id)
def subject(request, monkeypatch):
    from tests.support import interpreter

    if request.param[0] == "interpreter":
        interpreter.prepare(monkeypatch)
    return Subject(*request.param)


@pytest.fixture(params=CPU_CASES, ids=case_id)
def on_cpu(request):
    return Subject(*request.param)
