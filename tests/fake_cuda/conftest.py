import os

import pytest

from tests.fake_cuda.cases import CASES


def pytest_addoption(parser):
    parser.addoption(
        "--every-variant", action="store_true", help="compile each shape, and not each path once"
    )


@pytest.hookimpl(trylast=True)
def pytest_configure():
    del os.environ["TRITON_INTERPRET"]  # so nothing above may import Triton


def pytest_generate_tests(metafunc):
    """A test of a `case` has them all, or those whose names have one of the words of its `cases` mark."""
    if "case" in metafunc.fixturenames:
        words = mark.args if (mark := metafunc.definition.get_closest_marker("cases")) else [""]
        cases = [case for case in CASES if any(word in case.name for word in words)]
        assert cases, f"no case has any of {words} in its name"
        metafunc.parametrize("case", cases, ids=[case.name for case in cases])


@pytest.fixture(scope="session")
def compiler(request):
    from tests.fake_cuda.compiler import Compiler

    compiler = Compiler(request.config.getoption("--every-variant"))
    yield compiler
    compiler.close()


@pytest.fixture(scope="session")
def served(request, compiler):
    """Serves each case once. Its kernels are compiled while the next is served, if some test wants them."""
    from tests.fake_cuda.worker import serve

    records, compiles = {}, any("binaries" in item.fixturenames for item in request.session.items)

    def record_of(case):
        if case.name not in records:
            records[case.name] = None
            records[case.name] = serve(case)
            for variant in records[case.name].variants if compiles else ():
                compiler.start(variant)
        return records[case.name] or pytest.fail(f"{case.name} has failed above", pytrace=False)

    return record_of


@pytest.fixture
def record(case, served):
    return served(case)


@pytest.fixture
def binaries(record, compiler):
    return compiler.binaries(record.variants)
